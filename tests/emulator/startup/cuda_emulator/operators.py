"""Which CUDA kernels are replaced, and the rules of the real ones that the replacements keep."""

import os
import re
from pathlib import Path

import torch

from cuda_emulator import kernels
from cuda_emulator.stand_ins import STAND_INS

_CAPABILITY = int(os.environ["CUDA_EMU_CAPABILITY"])
_PRODUCTS = r"((add|badd)?b?mm|_convolution|convolution_backward)\.default"
# The fields of `Traits` in native/kernels.cpp. A pattern matches an aten name, or name.overload.
_TRAITS = {
    # The host waits, because a value decides the result's shape or is the result.
    "synchronizes": r"nonzero|masked_select|_unique2?|unique_(dim_)?consecutive|unique_dim|bincount|equal"
    r"|repeat_interleave|_ctc_loss\.Tensor",
    # Advances the generator, as does each operator that takes one.
    "random": r"native_dropout|.*_attention(_forward)?",
    # Refused under torch.use_deterministic_algorithms.
    "nondeterministic": r"(_adaptive_avg_pool[23]d|adaptive_max_pool2d|avg_pool3d|fractional_max_pool[23]d|_ctc_loss"
    r"|reflection_pad[13]d|grid_sampler_[23]d|_?upsample_(linear1d|bi(linear|cubic)2d(_aa)?|trilinear3d))_backward"
    r"|nll_loss2d_forward|put_",
    # Uploads indexes from the CPU, and waits if one is a mask.
    "indexes": r"index|_index_put_impl_",
    "mixes_devices": r"copy_|_foreach_.*",
    # Its schema does not say that it updates the running statistics.
    "writes_undeclared": r"(native|cudnn)_batch_norm",
    "no_integers": r"(add|badd)?b?mm|(add)?mv|dot|_convolution|_?upsample_bi(linear|cubic)2d(_aa)?|(avg|max)_pool.*",
    "one_dtype": rf"native_(layer|group)_norm|_scaled_dot_product_(flash|efficient)_attention|{_PRODUCTS}",
    "one_layout": r"_fused_(adamw?|sgd)_",
    # Returns its dropout's seed on the CPU, except in a capture.
    "seeds_on_host": r"_scaled_dot_product_efficient_attention|_efficient_attention_forward",
    # As tensor cores do. It is also many times faster than most CPUs' half precision.
    "sums_in_float": _PRODUCTS,
}
# Their real CUDA implementations launch nothing.
_KEPT = re.compile(
    r"empty|empty_strided|resize_|set_|is_set_to|record_stream|_local_scalar_dense|_fused_sdp_choice|is_pinned"
    r"|_efficientzerotensor|_use_(cudnn|miopen)_ctc_loss|_pin_memory"
)
# Composite operators that would reach a kernel or cuDNN without the dispatcher.
_ALSO = "aten::copy_", "aten::_convolution"


def install(package):
    """Replaces the kernels of a package that has just been imported."""
    if package != "torch":  # torchvision's and bitsandbytes' operators have CPU kernels too
        for name in _with_cuda_kernel(package):
            kernels().emu_replace(package.encode(), name.encode(), b"", None)
        return
    _replace_aten()
    if os.environ["CUDA_EMU_COUNTING"] == "1":
        torch.cuda._lazy_call(kernels().emu_blank_new_allocations)
    if os.environ["CUDA_EMU_INDUCTOR"] != "1":
        _compile_without_inductor()


def _replace_aten():
    checks_devices = _operators_with_device_check()
    patterns = {trait: re.compile(pattern) for trait, pattern in _TRAITS.items()}
    of_all = [] if _wheel_supports_the_card() else ["not_in_the_wheel"]
    for name in {*_with_cuda_kernel("aten"), *_ALSO}:
        short = name.removeprefix("aten::")
        base, _, overload = short.partition(".")
        schema = torch._C._get_schema(f"aten::{base}", overload)
        is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
        # Except on Hopper and later data center GPUs, this is a loop over mm, which first reads the offsets back.
        is_loop = base == "_grouped_mm" and _CAPABILITY not in (90, 100)
        if is_view or is_loop or _KEPT.fullmatch(base):
            continue
        full = f"{base}.{overload or 'default'}"
        traits = [trait for trait, pattern in patterns.items() if pattern.fullmatch(base) or pattern.fullmatch(full)]
        if any(each.name == "generator" for each in schema.arguments):
            traits.append("random")
        if short not in checks_devices or base.endswith("_attention_backward"):
            traits.append("takes_host_scalars")
        kernels().emu_replace(b"aten", name.encode(), " ".join(traits + of_all).encode(), STAND_INS.get(short))


def _with_cuda_kernel(space):
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    return [name for name in names if name.startswith(f"{space}::")]


def _operators_with_device_check():
    """These refuse even a CPU tensor with no dimensions."""
    declarations = Path(torch.__file__).parents[1] / "torchgen/packaged/ATen/native/native_functions.yaml"
    entries = declarations.read_text().split("\n- func: ")[1:]
    return {entry.partition("(")[0] for entry in entries if "device_check: NoCheck" not in entry}


def _wheel_supports_the_card():
    """Machine code runs within its generation, and PTX on all later ones."""
    return any(
        int(built) <= _CAPABILITY and (kind == "compute" or int(built) // 10 == _CAPABILITY // 10)
        for kind, built in re.findall(r"(sm|compute)_(\d+)", torch._C._cuda_getArchFlags())
    )


def _compile_without_inductor():
    """Dynamo and AOTAutograd are real. The graphs that they make run operator by operator."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(self, graph, inputs, **options):
        if not any(torch.is_tensor(each) and each.is_cuda for each in inputs):
            return inductor(self, graph, inputs, **options)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph
