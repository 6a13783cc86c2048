"""Samples stacked into tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kiln.data.loading.sampler import BatchIndexes
from kiln.data.loading.source import Sample, Unreadable
from kiln.errors import InputError

Kind = TypeVar("Kind", bound="Batch")
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Like `map`, on the loader's workers."""


def map_here(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return list(map(work, items))


class DeviceStore(Protocol):
    """Samples cached in device memory. Their batches carry only addresses into the store."""

    @property
    def is_full(self) -> bool:
        """Whether every sample has been stored or found unreadable."""

    def receive(self, batch: "Batch") -> "Batch":
        """Stores the samples that the batch carries. Called before the step."""

    def gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A micro-batch's fields, with the samples in place of their addresses. It is part of the step."""


@dataclass(frozen=True)
class NewSamples:
    """The samples of a batch that were not yet in the device store when the batch was read."""

    sampled: BatchIndexes
    """The whole batch's indexes, to read it again if the store is freed in the meantime."""
    indexes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    shapes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    content: Tensor | None = None
    """The samples, flattened and concatenated."""


@dataclass(frozen=True)
class Batch:
    tensors: dict[str, Any]
    """Tensors; after a task's own `collate`, also lists and dicts."""
    weights: Tensor
    # Kept on the host, so that reading them needs no device synchronization.
    total_weight: float
    samples: int
    """The number of real samples."""
    unreadable: tuple[Unreadable, ...] = ()
    new_samples: NewSamples | None = None
    store: DeviceStore | None = None
    is_real: np.ndarray | None = None
    """False for a repeat that pads the batch, and for an unreadable sample's placeholder. None if there is neither."""
    has_weight: np.ndarray | None = None
    """With a task's `loss_weights`, where some are zero."""
    tokens: int = 0
    """Of a language model's real samples, without padding."""

    @classmethod
    def of(
        cls: type[Kind],
        fields: dict[str, np.ndarray],
        weights: np.ndarray,
        unreadable: tuple[Unreadable, ...] = (),
        new_samples: NewSamples | None = None,
    ) -> Kind:
        return cls(
            tensors={name: torch.from_numpy(array) for name, array in fields.items()},
            weights=torch.from_numpy(weights.astype(np.float32)),
            total_weight=float(weights.sum()),
            samples=int(np.count_nonzero(weights > 0)),
            unreadable=unreadable,
            new_samples=new_samples,
            is_real=None if (weights > 0).all() else weights > 0,
        )

    def __len__(self) -> int:
        return len(self.weights)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(self, tensors=map_tensors(change, self.tensors), weights=change(self.weights))

    def laid_out(self, most: int, *, few_shapes: bool, agree: Callable[[int], int]) -> "Batch":
        """Arranged on the host for micro-batches of size `most`. `agree` gives the number that all ranks then make."""
        return self

    def laid_out_parts(self) -> list["Batch"]:
        """Each micro-batch as a batch, if they were laid out in shapes of their own."""
        return []

    def split(self, most: int) -> Iterator["MicroBatch"]:
        if len(self) <= most:
            yield MicroBatch(dict(self.tensors), self.weights)
        else:
            yield from map(self._part, self._slices(most))

    def split_for_evaluation(self, most: int) -> Iterator["MicroBatch"]:
        """A micro-batch loses its padding, unless that is all it has: every rank must make every call."""
        if self.is_real is None:
            yield from self.split(most)
            return
        for rows in self._slices(most):
            real = (rows.start + np.flatnonzero(self.is_real[rows])).tolist()
            yield self._part(real) if real else self._part(rows)._replace(is_real=False)

    def split_for_mean(self, most: int) -> Iterator["MicroBatch"]:
        """For a loss that is a mean over its micro-batch, which padding would enter, and no weight would make NaN."""
        if self.has_weight is None:
            yield from self.split(most)
            return
        is_real = np.ones(len(self), bool) if self.is_real is None else self.is_real
        for rows in self._slices(most):
            real, share = (rows.start + np.flatnonzero(is_real[rows])).tolist(), 1.0
            if not self.has_weight[rows].any():
                real, share = [int(self.has_weight.argmax())], 0.0
            if len(real) == 1 < rows.stop - rows.start:  # twice gives the same mean, and batch norm needs two
                real, share = real * 2, share / 2
            tensors, weights, _ = self._part(real)
            yield MicroBatch(tensors, weights * share)

    def _slices(self, most: int) -> Iterator[slice]:
        """Evenly sized, since a single sample would break batch norm."""
        count = -(-len(self) // most)
        size, longer = divmod(len(self), count)
        return (slice(*(at * size + min(at, longer) for at in (number, number + 1))) for number in range(count))

    def _part(self, rows: slice | list[int]) -> "MicroBatch":
        return MicroBatch(_rows_of(self.tensors, rows), self.weights[rows])


class MicroBatch(NamedTuple):
    tensors: dict[str, Any]
    weights: Tensor
    is_real: bool = True


def map_tensors(change: Callable[[Tensor], Tensor], fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: change(value) if isinstance(value, Tensor) else tree_map_only(Tensor, change, value)
        for name, value in fields.items()
    }


def _rows_of(value: Any, rows: Any) -> Any:
    """`rows` is a slice or a list."""
    if isinstance(value, dict):
        return {name: _rows_of(each, rows) for name, each in value.items()}
    if isinstance(value, list) and isinstance(rows, list):
        return [value[row] for row in rows]
    return value[rows] if isinstance(value, Tensor | list) else value


class BatchSource(ABC):
    """A dataset that reads a whole batch at once, where a Source reads sample by sample."""

    store: DeviceStore | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load_batch(self, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        """Called from several threads. Per-sample work goes through `mapper`."""


def collate(samples: Sequence[Sample]) -> Batch:
    return Batch.of(
        {name: _stacked(name, [sample.fields[name] for sample in samples]) for name in samples[0].fields},
        np.array([0.0 if sample.unreadable else sample.weight for sample in samples]),
        tuple(sample.unreadable for sample in samples if sample.unreadable),
    )


def _stacked(name: str, arrays: list[np.ndarray]) -> np.ndarray:
    """Sequences of different lengths are padded with zeros."""
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) == 1:
        return np.stack(arrays)
    if any(len(shape) != 1 for shape in shapes):
        cause = f"the samples' field {name!r} has the shapes {shapes[0]} and {shapes[-1]}, which cannot be stacked."
        raise InputError(cause, "resize or pad the samples in the dataset, or give the task a collate method.")
    padded = np.zeros((len(arrays), *shapes[-1]), arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded
