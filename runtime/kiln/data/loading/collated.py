"""A map-style dataset whose batches a task collates and weights itself."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kiln.data.loading.batch import Batch, BatchSource, Mapper, map_here
from kiln.data.loading.datasets import DatasetSource, with_names
from kiln.data.loading.sampler import BatchIndexes, SampleIndex
from kiln.errors import InputError


class CollatedSource(DatasetSource, BatchSource):
    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any], weigh: Callable[[dict[str, Any]], Any]
    ) -> None:
        super().__init__(dataset)
        self._collate, self._weigh = collate, weigh

    def load_batch(self, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        items, failures = zip(*map(self._read, sampled), strict=True)
        is_real = ~sampled.padding & np.array([failure is None for failure in failures])
        fields = {
            name: _checked(name, value, len(items)) for name, value in with_names(self._collate(list(items))).items()
        }
        weights = self._weights(fields, len(items)) * torch.from_numpy(is_real)
        return Batch(
            tensors=fields,
            weights=weights,
            total_weight=float(weights.double().sum()),
            samples=int(is_real.sum()),
            unreadable=tuple(filter(None, failures)),
            is_real=None if is_real.all() else is_real,
            has_weight=None if weights.all() else weights.bool().numpy(),
        )

    def _read(self, sample: SampleIndex) -> tuple[Any, Any]:
        rng = sample.rng()
        return self.read_or_replace(sample.index, lambda index: self.item(index, rng))

    def _weights(self, fields: dict[str, Any], samples: int) -> Tensor:
        weights = torch.as_tensor(given := self._weigh(fields), dtype=torch.float32)
        # A tensor with no dimension is a sum over the batch, which a micro-batch could not take its part of.
        if weights.shape != (samples,) and (weights.ndim or isinstance(given, Tensor)):
            cause = f"loss_weights gave the shape {tuple(weights.shape)}, for {samples} samples."
            raise InputError(cause, 'return 1, or one weight per sample, such as (batch["labels"] != -100).sum(1).')
        return weights.expand(samples)


def _checked(name: str, value: Any, samples: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _checked(f"{name}.{key}", each, samples) for key, each in value.items()}
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value) if value.dtype.kind in "biufc" else value.tolist()
    value = list(value) if isinstance(value, tuple) else value
    if isinstance(value, int | float | np.number) and not isinstance(value, bool):
        cause = f"collate gave {name!r} one number for the whole batch, which would be wrong for a micro-batch."
        raise InputError(cause, "give one per sample, or compute it in prepare.")
    entries = len(value) if isinstance(value, list) or (isinstance(value, Tensor) and value.ndim) else None
    if isinstance(value, Tensor | list) and entries != samples:
        cause = f"collate gave {name!r} a length of {entries or 0}, for {samples} samples, so it cannot be split."
        raise InputError(cause, "give each tensor and list one entry per sample; flatten or join them in prepare.")
    return value
