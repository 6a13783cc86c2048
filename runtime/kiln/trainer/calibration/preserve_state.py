"""Undoes what trial steps do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from kiln.data.loading.seeds import random_state_kept
from kiln.trainer.device import Device


@contextmanager
def preserve_state(model: nn.Module, device: Device) -> Iterator[None]:
    """Trials use the model itself: a copy would double the GPU memory, and would need compiling again."""
    saved = {name: tensor.detach().to("cpu", copy=True) for name, tensor in _tensors(model).items()}
    try:
        with random_state_kept(), device.fork_rng():
            yield
    finally:
        model.zero_grad()
        with torch.no_grad():
            for name, tensor in _tensors(model).items():
                tensor.copy_(saved[name])


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad} | dict(
        model.named_buffers()
    )
