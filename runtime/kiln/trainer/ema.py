"""An exponential moving average of the weights. It is updated after the step, and so outside any CUDA graph."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kiln.checkpoints.serialization import on_cpu
from kiln.checkpoints.state import copy_into, reshard, saved_tensors
from kiln.trainer.failures import masks_of


class WeightAverage:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay = model, decay
        self._updates, self._is_applied = 0, False
        masks = masks_of(model)
        self._live = {
            name: tensor
            for name, tensor in saved_tensors(model, frozen=False).items()
            if tensor.is_floating_point() and name not in masks
        }
        self._averages = {name: tensor.detach().clone() for name, tensor in self._live.items()}
        # FSDP shards the parameters and not the buffers, and one kernel cannot take both kinds.
        self._groups: dict[type, tuple[list[Tensor], list[Tensor]]] = {}
        for name, average in self._averages.items():
            averages, live = self._groups.setdefault(type(average), ([], []))
            averages.append(average)
            live.append(self._live[name])
        self.bytes = sum(tensor.numel() * tensor.element_size() for tensor in self._live.values())

    def update(self) -> None:
        self._updates += 1
        decay = min(self._decay, (1 + self._updates) / (10 + self._updates))  # or a short run would stay at its start
        for averages, live in self._groups.values():
            get_ema_multi_avg_fn(decay)(averages, live, None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """In here, the model has the average as its weights."""
        self._set_applied(True)
        try:
            yield
        finally:
            self._set_applied(False)

    def apply_for_good(self) -> None:
        self._set_applied(True)

    def state_dict(self) -> dict[str, Tensor]:
        """Also gives the model its own weights back, since a stop during validation saves them. All ranks call it."""
        self._set_applied(False)
        return {name: on_cpu(_whole(tensor)) for name, tensor in self._averages.items()}

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor], steps: int) -> None:
        """A weight that was not averaged before starts from its present value."""
        self._updates = steps
        for name, average in self._averages.items():
            if name in saved:
                copy_into(average, saved[name])
            else:
                average.copy_(self._live[name])

    @torch.no_grad()
    def _set_applied(self, applied: bool) -> None:
        if applied == self._is_applied:
            return
        self._is_applied = applied
        reshard(self._model)
        for name, tensor in self._live.items():  # in place, since CUDA graphs hold the addresses
            own = tensor.detach().clone()
            tensor.copy_(self._averages[name])
            self._averages[name].copy_(own)


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
