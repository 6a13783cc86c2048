"""The interface between what is trained and the engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kiln.data.source import Source

Tensors = dict[str, Tensor]
"""The samples' fields, stacked, on the device."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A task's defaults for the settings of the same names."""

    epochs: int = 10
    batch_size: int = 64
    lr: float = 1e-3


class Task(ABC):
    train_set: Source
    val_set: Source | None = None
    recipe: Recipe = Recipe()

    @abstractmethod
    def build_model(self) -> nn.Module:
        """On the CPU. The seed is already set."""

    def prepare(self, batch: Tensors) -> Tensors:
        """Work on the device before the model, outside autocast, such as normalising."""
        return batch

    @abstractmethod
    def forward(self, model: nn.Module, batch: Tensors) -> Any:
        """Calls the model, under autocast."""

    @abstractmethod
    def loss(self, outputs: Any, batch: Tensors) -> Tensor:
        """One value for each sample; the engine weights and averages them."""

    def metrics(self, outputs: Any, batch: Tensors) -> Tensors:
        """For each name, one value for each sample. Their means are reported as `val_NAME`."""
        return {}

    def build_optimizer(
        self, model: nn.Module, *, lr: float, weight_decay: float, fused: bool
    ) -> torch.optim.Optimizer:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
            {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        # None, unlike False, leaves torch its multi-tensor kernels.
        return torch.optim.AdamW(groups, lr=lr, fused=fused or None)

    def describe(self) -> dict[str, Any]:
        """What a user of the weights must know, as JSON; it is saved beside them."""
        return {}
