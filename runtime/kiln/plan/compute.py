"""Rules for the device, the precision, the memory format and the kernels."""

from dataclasses import replace

from kiln.plan.choice import Choice, given, impossible
from kiln.plan.inputs import AMPERE, NO_GPU, PlanInputs, capability_of
from kiln.plan.measurements import Variant
from kiln.settings.optimizers import OPTIMIZERS

CLEAR_GAIN = 1.05
"""A smaller difference between two trials is noise."""


def device(inputs: PlanInputs) -> Choice[str]:
    gpu, count = inputs.gpu, len(inputs.machine.gpus)
    if gpu is None:
        if inputs.settings.device == "cpu":
            return given("cpu")
        expected = inputs.machine.gpu_signs and inputs.machine.faults
        return Choice("cpu", "no GPU can be opened" if expected else "no GPU is visible")
    among = f", one of {count} GPUs" if count > 1 else ""
    return Choice(f"cuda:{inputs.gpu_index}", f"{gpu.name}, {gpu.total_bytes / 2**30:.0f} GiB{among}")


def precision_by_rule(inputs: PlanInputs) -> Choice[str]:
    gpu, asked = inputs.gpu, inputs.settings.precision
    has_bf16 = gpu.capability >= AMPERE if gpu else inputs.machine.cpu_has_bf16
    if asked == "bf16" and not has_bf16:
        return Choice(asked, "as you asked, but this hardware emulates bf16, which is slow", warn=True)
    if asked:
        return given(asked)
    if gpu is None:
        return Choice("bf16", "the CPU has native bf16") if has_bf16 else Choice("fp32", "the CPU has no native bf16")
    if has_bf16:
        return Choice("bf16", f"{capability_of(gpu)} has native bf16")
    if gpu.capability >= (7, 0):
        return Choice("fp16", f"{capability_of(gpu)} has no native bf16; fp16 uses a gradient scaler")
    return Choice("fp32", f"{capability_of(gpu)} has no tensor cores")


def channels_last_by_rule(inputs: PlanInputs) -> Choice[bool]:
    gpu, asked = inputs.gpu, inputs.settings.channels_last
    if not inputs.workload.convolutional:
        return impossible(asked, "the model has no 2-D convolutions")
    if inputs.settings.fsdp:
        return impossible(asked, "--fsdp needs the contiguous memory format")
    if gpu is None and inputs.workload.has_narrow_strided_conv:
        return impossible(asked, "oneDNN corrupts memory on this model's strided 1×1 convolution")
    if asked is not None:
        return given(asked)
    if inputs.workload.needs_plain_layout:
        return Choice(False, "the model calls view(), which fails in channels-last; reshape() would work")
    if gpu is None:
        return Choice(True, "the native format of oneDNN's CPU convolutions")
    if precision_by_rule(inputs).value == "fp32" and not tf32(inputs).value:
        return Choice(False, "it helps only on tensor cores")
    return Choice(True, "the native format of tensor-core convolutions")


def variant_by_rule(inputs: PlanInputs) -> Variant:
    return Variant(precision_by_rule(inputs).value, channels_last_by_rule(inputs).value)


def precision_rival(inputs: PlanInputs) -> Variant | None:
    """The precision to time against the rule's. Only on a CPU, where bf16 can be slower than fp32."""
    ruled = variant_by_rule(inputs)
    if inputs.gpu or inputs.settings.precision or ruled.precision == "fp32":
        return None
    return replace(ruled, precision="fp32")


def precision(inputs: PlanInputs) -> Choice[str]:
    gain = gain_of(inputs, precision_rival(inputs), over=variant_by_rule(inputs))
    if gain is None:
        return precision_by_rule(inputs)
    if gain > CLEAR_GAIN:
        return Choice("fp32", f"measured {gain:.2f}× the speed of bf16")
    return Choice("bf16", f"measured {1 / gain:.2f}× the speed of fp32")


def layout_rival(inputs: PlanInputs) -> Variant | None:
    if inputs.settings.channels_last is not None or not channels_last_by_rule(inputs).value:
        return None
    return Variant(precision(inputs).value, channels_last=False)


def channels_last(inputs: PlanInputs) -> Choice[bool]:
    gain = gain_of(inputs, layout_rival(inputs), over=Variant(precision(inputs).value, channels_last=True))
    if gain is None:
        return channels_last_by_rule(inputs)
    if gain > CLEAR_GAIN:
        return Choice(False, f"the contiguous format measured {gain:.2f}× its speed")
    return Choice(True, f"measured {1 / gain:.2f}× the speed of the contiguous format")


def eager_variant(inputs: PlanInputs) -> Variant:
    return Variant(precision(inputs).value, channels_last(inputs).value)


def gain_of(inputs: PlanInputs, alternative: Variant | None, *, over: Variant) -> float | None:
    """How many times faster `alternative` measured, or None if it was not timed or timings must be ignored."""
    if alternative is None or inputs.settings.deterministic:
        return None
    theirs, ours = inputs.measurements.step_seconds(alternative), inputs.measurements.step_seconds(over)
    return ours / theirs if theirs and ours else None


def tf32(inputs: PlanInputs) -> Choice[bool]:
    gpu, asked = inputs.gpu, inputs.settings.tf32
    if gpu is None:
        return impossible(asked, NO_GPU)
    if gpu.capability < AMPERE:
        return impossible(asked, f"{capability_of(gpu)} has no TF32")
    return Choice(True, "fp32 matmuls and convolutions run on tensor cores") if asked is None else given(asked)


def cudnn_autotune(inputs: PlanInputs) -> Choice[bool]:
    asked = inputs.settings.cudnn_autotune
    if inputs.gpu is None:
        return impossible(asked, NO_GPU)
    if inputs.settings.deterministic:
        return impossible(asked, "it picks kernels by timing them, which --deterministic rules out")
    if asked is not None:
        return given(asked)
    if inputs.workload.convolutional:
        return Choice(True, "input shapes are fixed, so cuDNN can pick its fastest kernels")
    return Choice(False, "the model has no 2-D convolutions")


def fused_optimizer(inputs: PlanInputs) -> Choice[bool]:
    asked, name = inputs.settings.fused_optimizer, inputs.settings.optimizer
    if not OPTIMIZERS[name].has_fused_kernel:
        return impossible(asked, f"{name} has no fused kernel")
    if name == "sgd" and inputs.settings.fsdp:
        return impossible(asked, "SGD's fused kernel does not take sharded weights")
    return Choice(True, "one kernel updates all weights") if asked is None else given(asked)


def deterministic(inputs: PlanInputs) -> Choice[bool]:
    return (
        given(True) if inputs.settings.deterministic else Choice(False, "faster, nondeterministic kernels are allowed")
    )
