"""Order is a function: a step's samples and their randomness follow from (seed, epoch, position) alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

# Keep the streams apart; numpy gives [1, 2] and [1, 2, 0] the same one.
_SHUFFLE, _AUGMENT = 1, 2
_BATCHES_SORTED_TOGETHER = 50


@dataclass(frozen=True)
class Draw:
    index: int
    seed: int
    epoch: int
    position: int
    padding: bool = False
    """A repeat with weight zero, which fills an epoch's last batch or a rank's share."""

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([_AUGMENT, self.seed, self.epoch, self.position])


@dataclass(frozen=True, kw_only=True, eq=False)
class Order:
    samples: int
    batch_size: int
    seed: int
    lengths: np.ndarray | None = None
    """If given, a batch holds samples of like length."""

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def draws(self, step: int) -> list[Draw]:
        """The whole batch of a step, counted from 0. Any slice of it can be loaded alone.

        Every batch is full, so that compiled code and tuned kernels see one shape and batch norm sees enough samples.
        """
        epoch, batch = divmod(step, self.steps_per_epoch)
        shuffled = _shuffled(self, epoch)
        return [
            Draw(int(shuffled[position % self.samples]), self.seed, epoch, position, padding=position >= self.samples)
            for position in range(batch * self.batch_size, (batch + 1) * self.batch_size)
        ]


def in_sequence(samples: int, batch_size: int, lengths: np.ndarray | None = None) -> Iterator[list[Draw]]:
    """Every sample once, for validation; the longest first, if lengths are known."""
    indexes = range(samples) if lengths is None else np.argsort(-lengths, kind="stable")
    for start in range(0, samples, batch_size):
        yield [Draw(int(index), 0, 0, int(index)) for index in indexes[start : start + batch_size]]


def share_of(draws: Sequence[Draw], rank: int, ranks: int) -> list[Draw]:
    """One rank's part of a batch. All parts are of one size, since the ranks must make the same calls."""
    own = list(draws[rank::ranks])
    return own + [replace(draws[0], padding=True)] * (-(-len(draws) // ranks) - len(own))


@lru_cache(maxsize=2)
def _shuffled(order: Order, epoch: int) -> np.ndarray:
    rng = np.random.default_rng([_SHUFFLE, order.seed, epoch])
    indexes = rng.permutation(order.samples)
    if order.lengths is not None:
        full = indexes[: order.samples - order.samples % order.batch_size]
        span = order.batch_size * _BATCHES_SORTED_TOGETHER
        for start in range(0, len(full), span):
            part = full[start : start + span]
            part[:] = part[np.argsort(order.lengths[part], kind="stable")]
        rng.shuffle(full.reshape(-1, order.batch_size))
    return indexes
