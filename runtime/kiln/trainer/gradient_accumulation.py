"""Gradient accumulation: one backward pass for each micro-batch, weighted so that their sum is the batch's mean."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from kiln.errors import InputError
from kiln.tasks import Tensors


def accumulate(
    micro_batches: list[tuple[Tensors, Tensor]],
    losses_of: Callable[[Tensors], Tensor],
    *,
    divisor: Tensor,
    scaler: torch.amp.GradScaler,
    context: Callable[[bool], AbstractContextManager[None]],
) -> Tensor:
    """Returns the loss. `context` wraps each pass, and is told whether it is the last, in which DDP synchronizes."""
    total = torch.zeros((), device=divisor.device)
    for number, (tensors, weights) in enumerate(micro_batches, start=1):
        with context(number == len(micro_batches)):
            loss = weighted_sum(losses_of(tensors), weights) / divisor
            scaler.scale(loss).backward()
        total += loss.detach()
    return total


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.shape[:1] != weights.shape:
        given = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        cause = f"a task's loss and metrics must give one value per sample, not {given} for {len(weights)} samples."
        raise InputError(cause, 'pass reduction="none" to the loss, and take no mean.')
    values = values.float()
    return ((values.flatten(1).mean(1) if values.ndim > 1 else values) * weights).sum()
