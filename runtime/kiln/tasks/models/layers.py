"""Inspects and adjusts any model: its head, frozen layers and attention, its outputs for a few tokens, its errors."""

import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from kiln.data.batch import random_state_kept
from kiln.errors import InputError, KilnError
from kiln.plan import Workload
from kiln.tasks.task import blocks_of

_MODEL_CODE = re.compile(r"/(transformers|timm|peft|torchvision/models|torch/autograd)/")

_USUAL_DEVIATION = 0.02

_BACKBONE = "backbone"

_PADDING = 3
_ROUNDING = {torch.float32: 1e-4}
_HALF_ROUNDING = 0.05
_HELD_AT_ONCE = 2**28
"""Weights. In fp32, that is 1 GiB."""
MOST_DRIFT = 0.05
"""How far a saved model's outputs may be from the trained one's, as a share of what training changed."""

_BEFORE_FEED_FORWARD = {
    "distilbert": lambda body: body.transformer.layer[-1].sa_layer_norm,
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "electra"), lambda body: body.encoder.layer[-1].attention.output.LayerNorm
    ),
}
ENCODERS = tuple(_BEFORE_FEED_FORWARD)

_DECODERS = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
"""Their attention is purely causal, apart from a sliding window, so no token attends to right padding."""
_NAME = "kiln_no_mask"
_LARGEST_FLASH_HEAD = 256
_WIDEST_CHANNEL_BLOCK = 16


def require_packages(extra: str, *names: str) -> None:
    """`extra` is the one of torchkiln-runtime that installs them."""
    if lacking := next((name for name in names if not find_spec(name)), None):
        raise InputError(f"this needs {lacking}, which is not installed.", f"pip install 'torchkiln-runtime[{extra}]'.")


@contextmanager
def explaining_model_errors(name: str) -> Iterator[None]:
    """For the built-in tasks. In a user's task, the traceback is what helps."""
    try:
        yield
    except (KilnError, OSError, MemoryError):
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _MODEL_CODE.search(frame.filename)]
        if not frames:
            raise
        said = " ".join(str(error).split())[:300].rstrip(".")
        place = f"{frames[-1].filename.rpartition('/')[2]}:{frames[-1].lineno}"
        cause = f"{name} cannot be trained: {type(error).__name__} in {place}{': ' if said else ''}{said}."
        raise InputError(cause, "choose another model, or call this one from a --task of your own.") from None


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ").splitlines()[0][:300]


def savable(config: Any) -> Any:
    """An inconsistent one, such as a temperature with no sampling, keeps only its special tokens."""
    try:
        config.validate(strict=True)
    except ValueError:
        return type(config)(bos_token_id=config.bos_token_id, eos_token_id=config.eos_token_id)
    return config


def head_modules(model: Any) -> dict[str, nn.Module]:
    children = model.named_children()
    return {name: part for name, part in children if part is not model.base_model and list(part.parameters())}


def are_same_classes(published: Sequence[str], classes: Sequence[str]) -> bool:
    return [str(name).casefold() for name in published] == [name.casefold() for name in classes]


def reset_output_layer(model: Any) -> None:
    """Transformers keeps the layer whenever the number of classes matches, even if the classes differ."""
    layers = [
        layer for part in head_modules(model).values() for layer in part.modules() if isinstance(layer, nn.Linear)
    ]
    for layer in [layer for layer in layers if layer.out_features == model.config.num_labels][-1:]:
        nn.init.normal_(layer.weight, std=getattr(model.config, "initializer_range", None) or _USUAL_DEVIATION)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def heads_of(model: Any) -> list[nn.Module]:
    """What timm or Transformers calls the head; for any other model, its last linear or convolutional layer."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
    if hasattr(model, "get_classifier"):
        found = model.get_classifier()
        if heads := [each for each in (found if isinstance(found, tuple) else [found]) if isinstance(each, nn.Module)]:
            return heads
    if getattr(model, "base_model_prefix", None) and model.base_model is not model:
        return list(head_modules(model).values())
    return _layers_in(model)[-1:]


def output_layers(model: nn.Module, outputs: int) -> list[nn.Linear | nn.Conv2d]:
    """Several, where heads are averaged, or where PEFT keeps a copy."""
    return [layer for head in heads_of(model) for layer in _layers_in(head) if len(layer.weight) == outputs]


def _layers_in(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def freeze(model: nn.Module, names: str) -> None:
    """A name matches whole parts of a parameter's dotted name, and may have wildcards."""
    parameters = dict(model.named_parameters())
    for name in filter(None, map(str.strip, names.split(","))):
        found = [weight for full, weight in parameters.items() if fnmatchcase(f".{full}.", f"*.{name}.*")]
        if not found and name == _BACKBONE:
            in_head = {id(weight) for head in heads_of(model) for weight in head.parameters()}
            found = [weight for weight in parameters.values() if id(weight) not in in_head]
        if not found:
            depth = 1 if len({full.partition(".")[0] for full in parameters}) > 4 else 2
            known = list(dict.fromkeys(".".join(full.split(".")[:-1][:depth]) or full for full in parameters))
            fix = f"use {_BACKBONE}, or names such as {', '.join(known[:12])}."
            raise InputError(f"--freeze {name} matches no parameter of the model.", fix)
        for weight in found:
            weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in parameters.values()):
        raise InputError(f"--freeze {names} leaves nothing to train.", "freeze fewer modules.")
    for norm in model.modules():
        if isinstance(norm, _BatchNorm) and norm.affine and not norm.weight.requires_grad:
            # Its running statistics stay too. timm would swap the class, which changes the state dict.
            vars(norm.eval())["train"] = partial(_stay_in_eval_mode, norm)


def release_norms(model: nn.Module) -> None:
    """So that a model which is pickled whole holds nothing of torchkiln's."""
    for module in model.modules():
        if getattr(module.train, "func", None) is _stay_in_eval_mode:
            del vars(module)["train"]


def _stay_in_eval_mode(norm: nn.Module, mode: bool = True) -> nn.Module:
    return norm


def count_parameters(model: nn.Module) -> int:
    return sum(map(_size_of, model.parameters()))


def describe_trainable(model: nn.Module) -> str:
    total = count_parameters(model)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return f"all {total:,}" if trained == total else f"{trained:,} of {total:,} ({trained / total:.2%})"


def _size_of(weight: nn.Parameter) -> int:
    """A quantized one holds two values in each byte."""
    return state.shape.numel() if (state := getattr(weight, "quant_state", None)) else weight.numel()


def drift(saved: Tensor, trained: Tensor, untrained: Tensor) -> float:
    """How far `saved` is from `trained`, as a share of what training changed. Rounding in fp32 always passes."""
    if saved.shape != trained.shape or not torch.equal(saved.isfinite(), finite := trained.isfinite()):
        return torch.inf
    saved, trained, untrained = (each[finite].double().nan_to_num(0, 0, 0) for each in (saved, trained, untrained))
    least = _ROUNDING[torch.float32] * float(trained.norm()) / MOST_DRIFT
    return float((saved - trained).norm()) / max(float((trained - untrained).norm()), least, 1e-12)


@contextmanager
def in_fp32(model: Any, device: torch.device | str) -> Iterator[None]:
    """Evaluates on `device` in fp32, since the noise of half precision would hide a small difference.

    A large model is converted one block at a time, so that it is never copied whole. Afterwards all is as it was.
    """
    device, parts = torch.device(device), list[nn.Module]()
    if _size(model) > _HELD_AT_ONCE:
        ends = [getattr(model, f"get_{side}_embeddings", lambda: None)() for side in ("input", "output")]
        parts = [*blocks_of(model), *(end for end in ends if end is not None and _size(end) > _HELD_AT_ONCE)]
    in_parts = {id(tensor) for part in parts for tensor in _tensors(part)}

    def convert(tensors: list[Tensor], undo: ExitStack) -> None:
        for tensor in tensors:
            _set(undo, tensor, "data", converted(tensor.data))

    def enter(part: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        convert(_tensors(part), of_part)
        return tree_map_only(Tensor, converted, inputs)

    def converted(tensor: Tensor) -> Tensor:
        tensor = tensor.to(device)  # first, so that half as much is copied
        return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

    gpus = [device] if device.type == "cuda" else []
    with ExitStack() as undo, ExitStack() as of_part, torch.no_grad(), random_state_kept(), torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for backend in (torch.backends.cuda.matmul, torch.backends.cudnn):
            _set(undo, backend, "allow_tf32", False)
        _set(undo, torch.backends.cudnn, "benchmark", False)
        for module in model.modules():
            _set(undo, module, "training", False)
            if state := getattr(getattr(module, "_parameters", {}).get("weight"), "quant_state", None):
                _set(undo, state, "dtype", torch.float32)
                _set(undo, module, "compute_dtype", torch.float32)
                _set(undo, module, "compute_type_is_set", True)
                vars(module)["support_avx512bf16_for_cpu"] = False  # bitsandbytes would repack it for inference alone
        convert([tensor for tensor in _tensors(model) if id(tensor) not in in_parts], undo)
        for part in parts:
            undo.enter_context(part.register_forward_pre_hook(enter))
            undo.enter_context(part.register_forward_hook(lambda *_: of_part.close()))
        yield


def _set(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _tensors(module: nn.Module) -> list[Tensor]:
    """Without quantized weights, which are on their device already."""
    return [each for each in (*module.parameters(), *module.buffers()) if not getattr(each, "quant_state", None)]


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def padding_side(model: Any, tokens: list[int], pad: int) -> Literal["left", "right"]:
    """The side on which padding does not change a classifier's logits. XLNet reads the last position, even padding."""
    mask, padding = [1] * len(tokens), [pad] * _PADDING
    with _evaluating(model):
        alone = _logits(model, [tokens], [mask])
        right = _logits(model, [tokens + padding], [mask + [0] * _PADDING])
        if _is_rounding(model, right - alone, alone):
            return "right"
        left = _logits(model, [padding + tokens], [[0] * _PADDING + mask])
    return "left" if _is_rounding(model, left - alone, alone) else "right"


def sees_later_tokens(model: Any, tokens: list[int]) -> bool:
    half = len(tokens) // 2
    with _evaluating(model):
        one, other = _logits(model, [tokens, tokens[:half] + tokens[:half]], [[1] * 2 * half] * 2)
    return not _is_rounding(model, (one - other)[:half], one - other)


def gives_its_logits(model: Any, tokens: list[int], other_way: Callable[..., Tensor]) -> bool:
    """Whether `other_way` gives the same logits as the model's own `forward`."""
    ids = torch.tensor([tokens], device=model.device)
    with _evaluating(model):
        own = _logits(model, [tokens], [[1] * len(tokens)])
        try:
            return _is_rounding(model, other_way(input_ids=ids, attention_mask=torch.ones_like(ids)) - own, own)
        except Exception:  # a model that is put together differently can raise anything
            return False


def _logits(model: Any, ids: list[list[int]], mask: list[list[int]]) -> Tensor:
    inputs = {"input_ids": ids, "attention_mask": mask}
    return model(**{name: torch.tensor(rows, device=model.device) for name, rows in inputs.items()}).logits.float()


def _is_rounding(model: Any, difference: Tensor, scale: Tensor) -> bool:
    return bool(difference.abs().max() <= _ROUNDING.get(model.dtype, _HALF_ROUNDING) * scale.abs().max())


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    model.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield


def compute_first_token_only(model: Any) -> None:
    """The logits and the gradients stay the same. Other architectures are left alone."""
    find = _BEFORE_FEED_FORWARD.get(model.config.model_type)
    if find and not getattr(model.config, "chunk_size_feed_forward", 0):
        find(model.base_model).register_forward_hook(_first_token)


def _first_token(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output[:, :1]


def avoid_cudnn_attention() -> None:
    """From torch 2.11 it is the first choice on Hopper, though it builds a plan for each shape.

    Its gradients can also be NaN where the other kernels' are not: https://github.com/pytorch/pytorch/issues/196678
    """
    getattr(torch.backends.cuda, "enable_cudnn_sdp", lambda enabled: None)(False)


def is_well_known(model: Any) -> bool:
    return model.config.model_type in (*ENCODERS, *_DECODERS)


def takes_ready_masks(model: Any) -> bool:
    """Whether it is an encoder that uses a 4-D mask as it is."""
    return model.config.model_type in ENCODERS and has_sdpa(model)


def skip_mask_building(model: Any, max_length: int, *, has_padding: bool) -> None:
    """Only where the model is known to need no mask. During CUDA graph capture it would build one anyway."""
    import transformers

    config = model.config
    sees_all = (getattr(config, "sliding_window", None) or max_length) >= max_length
    needs_none = (config.model_type in ENCODERS and not has_padding) or (config.model_type in _DECODERS and sees_all)
    if needs_none and has_sdpa(model):
        # An implementation that has no mask function is given no mask.
        transformers.AttentionInterface.register(_NAME, sdpa)
        config._attn_implementation = _NAME


def sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any) -> Any:
    """Transformers' own, which with no mask leaves grouped keys as they are.

    Only FlashAttention takes those. Without it, torch would fall back to the math kernel and its full scores.
    """
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    groups = query.shape[1] // key.shape[1]
    is_left_grouped = groups > 1 and attention_mask is None and key.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    if is_left_grouped and query.is_cuda and (value.dtype == torch.float32 or not _has_flash(query.device)):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _has_flash(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def has_sdpa(model: Any) -> bool:
    import transformers

    return model.config._attn_implementation == "sdpa" and not transformers.__version__.startswith("4.")


def size_of_model(model: nn.Module) -> Workload:
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    return Workload(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        convolutional=bool(convolutions),
        has_narrow_strided_conv=any(map(_is_narrow_and_strided, convolutions)),
    )


def _is_narrow_and_strided(conv: nn.Conv2d) -> bool:
    """See https://github.com/uxlfoundation/oneDNN/issues/6035. Depthwise convolutions take another kernel."""
    is_depthwise = 1 < conv.groups == conv.in_channels
    is_narrow = not is_depthwise and conv.in_channels // conv.groups < _WIDEST_CHANNEL_BLOCK
    return conv.kernel_size == (1, 1) and max(conv.stride) > 1 and is_narrow
