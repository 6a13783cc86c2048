"""Metrics over a whole dataset, from a task's `build_metrics`: torchmetrics objects, and functions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kiln.errors import InputError
from kiln.trainer.strategy import Strategy

_HALF = (torch.float16, torch.bfloat16)


class SetMetrics:
    def __init__(self, metrics: Any, device: torch.device) -> None:
        if not hasattr(metrics, "items") or not all(callable(metric) for _, metric in metrics.items()):
            fix = 'return a dict, such as {"f1": torchmetrics.F1Score("binary")}.'
            raise InputError(f"the task's build_metrics returned {str(metrics)[:100]}.", fix)
        self._metrics, self._device = dict(metrics.items()), device
        self._objects = {name: each for name, each in self._metrics.items() if hasattr(each, "compute")}
        for metric in self._objects.values():
            metric.to(device).reset()
            for part in _parts_of(metric):
                part.distributed_available_fn = lambda: False  # its own sync hangs if the ranks' batches differ
        self._inputs: list[tuple[Any, ...]] = []
        self._is_updated = False
        self.higher_is_better: dict[str, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def update(self, inputs: tuple[Any, ...]) -> None:
        if all(isinstance(each, Tensor) and not each.numel() for each in inputs):
            return  # as where a micro-batch has no labeled token; torchmetrics would fail
        inputs = tree_map_only(Tensor, lambda each: each.float() if each.dtype in _HALF else each, inputs)
        for metric in self._objects.values():
            metric.update(*inputs)
        self._is_updated = True
        if len(self._objects) < len(self._metrics):
            self._inputs.append(inputs)

    def compute(self, strategy: Strategy) -> dict[str, Any]:
        if not self:
            return {}
        if strategy.world_size > 1:
            self._merge_states(strategy)
        gathered = strategy.all_gather(tree_map_only(Tensor, Tensor.cpu, self._inputs))
        arguments = [_joined(parts) for parts in zip(*(inputs for own in gathered for inputs in own), strict=True)]
        results: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            value = _plain(metric.compute() if name in self._objects else metric(*arguments))
            for key, each in value.items() if isinstance(value, dict) else [(name, value)]:
                results[key := f"{name}_{key}" if key in results or key in self._metrics.keys() - {name} else key] = (
                    each
                )
                if isinstance(is_higher := getattr(metric, "higher_is_better", None), bool):
                    self.higher_is_better[key] = is_higher
        return strategy.all_gather(results, patient=True)[0]  # all ranks must stop early together

    def _merge_states(self, strategy: Strategy) -> None:
        for part in (part for metric in self._objects.values() for part in _parts_of(metric)):
            own = tree_map_only(Tensor, Tensor.cpu, part.metric_state) if self._is_updated else None
            states = [
                tree_map_only(Tensor, lambda each: each.to(self._device), state)
                for state in strategy.all_gather(own)
                if state
            ]
            for name, reduce in part._reductions.items() if states else ():
                values = [state[name] for state in states]
                if isinstance(values[0], list):
                    setattr(part, name, [item for value in values for item in value])
                else:
                    setattr(part, name, reduce(torch.stack(values)) if reduce else torch.stack(values))
            part._update_count = max(1, part._update_count)


def _parts_of(metric: Any) -> list[Any]:
    """A wrapper holds other metrics."""
    return [module for module in metric.modules() if hasattr(module, "metric_state")]


def _joined(parts: tuple[Any, ...]) -> Any:
    """One array; or a list with an entry for each sample, if their shapes differ or they are no tensors."""
    if all(isinstance(part, Tensor) for part in parts) and len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate([np.atleast_1d(part.numpy()) for part in parts])
    return [tree_map_only(Tensor, Tensor.numpy, entry) for part in parts for entry in part]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
