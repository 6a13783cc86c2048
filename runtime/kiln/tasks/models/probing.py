"""Runs a Transformers model on a few tokens, to detect behavior that its config does not state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

_PADDING = 3
_ROUNDING = {torch.float32: 1e-4}
_HALF_ROUNDING = 0.05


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
