"""What is exported: a function of named tensors, inputs to trace and verify it with, and metadata."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Inputs = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class ExportTarget:
    model: nn.Module
    call: Callable[[nn.Module, Inputs], Any]
    """Returns a tensor, or tensors in a tuple or under their names."""
    example: Inputs
    trials: list[Inputs]
    """Inputs for verification. They differ in size from the example on every dynamic axis."""
    axes: dict[str, dict[int, str]]
    """The names of each input's dynamic axes."""
    metadata: dict[str, str]

    def outputs(self, inputs: Inputs) -> dict[str, Tensor]:
        returned = self.call(self.model, inputs)
        parts = returned.items() if isinstance(returned, Mapping) else [("output", returned)]
        named: dict[str, Tensor] = {}
        for key, part in parts:
            name = f"{key}_output" if key in inputs else str(key)
            tensors = [leaf for leaf in tree_leaves(part) if isinstance(leaf, Tensor)]
            named |= {name if len(tensors) == 1 else f"{name}_{at}": tensor for at, tensor in enumerate(tensors)}
        return named

    @torch.no_grad()
    def expected(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.outputs(inputs)


class Positional(nn.Module):
    """Wraps the target in a module with positional inputs, as both exporters require."""

    def __init__(self, target: ExportTarget) -> None:
        super().__init__()
        self.model = target.model
        self._target = target

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._target.outputs(dict(zip(self._target.example, tensors, strict=True))).values())
