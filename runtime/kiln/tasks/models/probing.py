"""Runs a model on a few tokens, to detect what its config does not state, or what saving changed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kiln.data.loading.seeds import random_state_kept
from kiln.tasks.blocks import blocks_of

_PADDING = 3
_ROUNDING = {torch.float32: 1e-4}
_HALF_ROUNDING = 0.05
_HELD_AT_ONCE = 2**28
"""Weights. In fp32, that is 1 GiB."""
MOST_DRIFT = 0.05
"""How far a saved model's outputs may be from the trained one's, as a share of what training changed."""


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

    gpus = [device] * (device.type == "cuda")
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
