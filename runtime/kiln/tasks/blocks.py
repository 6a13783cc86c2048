"""A model's repeated blocks: the units of gradient checkpointing and FSDP sharding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def blocks_of(model: nn.Module) -> Iterator[nn.Module]:
    """The children of its outermost ModuleList and Sequential containers that have parameters."""
    for child in model.children():
        is_member = isinstance(model, nn.ModuleList | nn.Sequential)
        if is_member and not isinstance(child, nn.ModuleList | nn.ModuleDict):  # those are never called
            if next(child.parameters(), None) is not None:
                yield child
        else:
            yield from blocks_of(child)


def enable_gradient_checkpointing(model: nn.Module) -> None:
    """Patches each block's `forward`, since a wrapper module would change the state dict's keys."""
    for block in blocks_of(model):
        if getattr(block.forward, "func", None) is not _recomputed:
            block.forward = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, **options)
