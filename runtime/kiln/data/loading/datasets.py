"""Adapts a map-style torch Dataset, or any sequence of samples, to a Source."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from kiln.data.loading.batch import BatchSource
from kiln.data.loading.seeds import seed_globals
from kiln.data.loading.source import Sample, Source, Unreadable
from kiln.errors import InputError

_MAX_PLACEHOLDERS = 8
"""A neighboring sample fills an unreadable sample's slot, with weight zero."""


class DatasetSource:
    """The dataset's transforms use the global RNGs, so it is read by worker processes and never by threads."""

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        ):
            cause = f"a dataset needs __len__ and __getitem__, and {type(dataset).__name__} is not map-style."
            raise InputError(cause, "use a map-style dataset, not a DataLoader or an IterableDataset.")
        self._dataset = dataset
        self.lengths = np.asarray(dataset.lengths) if hasattr(dataset, "lengths") else None

    def __len__(self) -> int:
        return len(self._dataset)

    def item(self, index: int, rng: np.random.Generator) -> Any:
        seed_globals(int(rng.integers(2**32)))
        return self._dataset[index]

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        fields, unreadable = self.read_or_replace(index, lambda at: as_fields(self.item(at, rng)))
        return Sample(fields, unreadable=unreadable)

    def read_or_replace(self, index: int, read: Callable[[int], Any]) -> tuple[Any, Unreadable | None]:
        try:
            return read(index), None
        except OSError as error:  # a missing or damaged file
            for other in range(index + 1, index + _MAX_PLACEHOLDERS):
                with suppress(OSError):
                    return read(other % len(self)), Unreadable(f"sample {index}", str(error))
            raise


def as_fields(item: Any) -> dict[str, np.ndarray]:
    return {name: _array(name, value) for name, value in with_names(item).items()}


def as_source(data: Any) -> Source | BatchSource:
    is_source = isinstance(data, BatchSource) or (hasattr(data, "load") and not hasattr(data, "__getitem__"))
    return data if is_source else DatasetSource(data)


def with_names(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    parts = item if isinstance(item, tuple | list) else (item,)
    if len(parts) > 2:
        raise InputError(f"a sample has {len(parts)} parts with no names.", "return a dict, or (input, target).")
    return dict(zip(("input", "target"), parts, strict=False))


def _array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        cause = f"the field {name!r} of a sample is a {type(value).__name__}, which cannot become a tensor."
        raise InputError(
            cause, "convert it to numbers in the dataset, leave it out, or give the task a collate method."
        )
    # numpy makes Python floats float64, but models expect float32.
    return array.astype(np.float32) if array.dtype.kind == "f" and isinstance(value, float | list) else array
