"""Gradient accumulation: one backward pass for each micro-batch, weighted so that their sum is the batch's mean."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from kiln.data.loading.batch import MicroBatch
from kiln.errors import InputError


def accumulate(
    micro_batches: list[MicroBatch],
    summed_loss: Callable[[MicroBatch], Tensor],
    *,
    divisor: Tensor,
    scaler: torch.amp.GradScaler,
    context: Callable[[bool], AbstractContextManager[None]],
) -> Tensor:
    """Returns the loss. `context` wraps each pass, and is told whether it is the last, in which DDP synchronizes."""
    total = torch.zeros((), device=divisor.device)
    for number, micro_batch in enumerate(micro_batches, start=1):
        with context(number == len(micro_batches)):
            loss = summed_loss(micro_batch) / divisor
            scaler.scale(loss).backward()
        total += loss.detach()
    return total


def weighted_sum(values: Tensor, weights: Tensor, *, may_be_mean: bool = False) -> Tensor:
    """With `may_be_mean`, a scalar is taken as the mean under these weights."""
    if may_be_mean and isinstance(values, Tensor) and not values.ndim:
        return torch.where((total := weights.sum()) > 0, values.float(), 0) * total  # a mean over no tokens is NaN
    if not isinstance(values, Tensor) or values.shape[:1] != weights.shape:
        given = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        cause = f"a task's loss and metrics must give one value per sample, not {given} for {len(weights)} samples."
        fix = 'pass reduction="none" to the loss, and take no mean. For a scalar loss, define loss_weights: it returns '
        fix += "1 for a mean over samples. For a metric over the whole set, define build_metrics."
        raise InputError(cause, fix)
    values = values.float()
    return ((values.flatten(1).mean(1) if values.ndim > 1 else values) * weights).sum()
