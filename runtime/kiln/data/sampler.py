"""What the loader expects of a dataset; and the sampler, whose order is a function of seed, epoch and position."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import numpy as np

# Seed prefixes that keep the RNG streams apart: numpy treats the seeds [1, 2] and [1, 2, 0] as equal.
_SHUFFLE, _AUGMENT, _AUGMENT_BATCH = 1, 2, 3
_BATCHES_SORTED_TOGETHER = 50


@dataclass(frozen=True)
class Unreadable:
    name: str
    cause: str


@dataclass(frozen=True)
class Sample:
    fields: dict[str, np.ndarray]
    weight: float = 1.0
    """Its weight in the loss: 1 for an image, or a text's number of tokens."""
    unreadable: Unreadable | None = None
    """Set when `fields` are a placeholder for an unreadable sample, which has weight zero."""


class Source(Protocol):
    def __len__(self) -> int: ...

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        """Called from several threads. All randomness must come from `rng`."""


def lengths_of(source: object) -> np.ndarray | None:
    """Each sample's length, from the optional `lengths` attribute of a source with variable-length samples."""
    return getattr(source, "lengths", None)


@dataclass(frozen=True)
class SampleIndex:
    index: int
    seed: int
    epoch: int
    position: int
    padding: bool = False
    """A repeat with weight zero, which pads an epoch's last batch or a rank's shard."""

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([_AUGMENT, self.seed, self.epoch, self.position])


@dataclass(frozen=True, eq=False)
class BatchIndexes:
    """A batch's sample indexes, as arrays. Iterating yields a SampleIndex for each."""

    indexes: np.ndarray
    positions: np.ndarray
    padding: np.ndarray
    seed: int = 0
    epoch: int = 0

    @classmethod
    def of(cls, indexes: "np.ndarray | list[int]") -> "BatchIndexes":
        indexes = np.asarray(indexes, np.int64)
        return cls(indexes, indexes, np.zeros(len(indexes), bool))

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, part: slice | np.ndarray) -> "BatchIndexes":
        return BatchIndexes(self.indexes[part], self.positions[part], self.padding[part], self.seed, self.epoch)

    def __iter__(self) -> Iterator[SampleIndex]:
        for index, position, padding in zip(
            self.indexes.tolist(), self.positions.tolist(), self.padding.tolist(), strict=True
        ):
            yield SampleIndex(index, self.seed, self.epoch, position, padding)

    def uniform(self, count: int) -> np.ndarray:
        """A row of random numbers in [0, 1) for each sample, which does not depend on the rest of the batch."""
        first, last = int(self.positions.min()), int(self.positions.max())
        # Each double takes one step of the generator, so it can advance straight to a position's row.
        bits = np.random.PCG64([_AUGMENT_BATCH, self.seed, self.epoch]).advance(first * count)
        return np.random.Generator(bits).random((last - first + 1, count))[self.positions - first]


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchSampler:
    samples: int
    batch_size: int
    seed: int
    lengths: np.ndarray | None = None
    """If given, a batch holds samples of similar length."""

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def batch_indexes(self, step: int) -> BatchIndexes:
        """The whole batch of a step, counted from 0. Any slice of it can be loaded alone.

        Every batch is full, so that compiled code and tuned kernels see one shape and batch norm sees enough samples.
        """
        epoch, batch = divmod(step, self.steps_per_epoch)
        positions = np.arange(batch * self.batch_size, (batch + 1) * self.batch_size)
        indexes = _shuffled(self, epoch)[positions % self.samples]
        return BatchIndexes(indexes, positions, positions >= self.samples, self.seed, epoch)


def sequential_batches(samples: int, batch_size: int, lengths: np.ndarray | None = None) -> Iterator[BatchIndexes]:
    """Every sample once, for validation; the longest first, if lengths are known."""
    sampled = BatchIndexes.of(np.arange(samples) if lengths is None else np.argsort(-lengths, kind="stable"))
    for start in range(0, samples, batch_size):
        yield sampled[start : start + batch_size]


def shard_for_rank(sampled: BatchIndexes, rank: int, ranks: int) -> BatchIndexes:
    """One rank's part of a batch. All parts have the same size, since the ranks must make the same calls."""
    if ranks == 1:
        return sampled
    places = rank + ranks * np.arange(-(-len(sampled) // ranks))
    is_extra = places >= len(sampled)
    own = sampled[np.where(is_extra, 0, places)]
    return replace(own, padding=own.padding | is_extra)


@lru_cache(maxsize=2)
def _shuffled(sampler: BatchSampler, epoch: int) -> np.ndarray:
    rng = np.random.default_rng([_SHUFFLE, sampler.seed, epoch])
    indexes = rng.permutation(sampler.samples)
    if sampler.lengths is not None:
        full = indexes[: sampler.samples - sampler.samples % sampler.batch_size]
        span = sampler.batch_size * _BATCHES_SORTED_TOGETHER
        for start in range(0, len(full), span):
            part = full[start : start + span]
            part[:] = part[np.argsort(sampler.lengths[part], kind="stable")]
        rng.shuffle(full.reshape(-1, sampler.batch_size))
    return indexes
