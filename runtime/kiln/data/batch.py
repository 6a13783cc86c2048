"""Samples stacked into tensors, from any map-style dataset, with the global RNGs seeded for each."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset

from kiln.data.sampler import BatchIndexes, Sample, SampleIndex, Source, Unreadable
from kiln.errors import InputError

Kind = TypeVar("Kind", bound="Batch")
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Like `map`, on the loader's workers."""

_MAX_PLACEHOLDERS = 8
"""A neighboring sample fills an unreadable sample's slot, with weight zero."""


def seed_globals(seed: int) -> None:
    """Seeds Python, numpy and torch on the CPU. Cheap enough to call for every sample."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def random_state() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    numpy = (kind, np.asarray(keys, np.int64), *rest)  # older safetensors has no uint32
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state()}


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])


@contextmanager
def random_state_kept() -> Iterator[None]:
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


def seed_from(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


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
