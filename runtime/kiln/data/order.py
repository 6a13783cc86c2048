"""Order is a function: a step's samples and their randomness follow from (seed, epoch, position) alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

# Keep the streams apart; numpy gives [1, 2] and [1, 2, 0] the same one.
_SHUFFLE, _AUGMENT = 1, 2


@dataclass(frozen=True)
class Draw:
    index: int
    seed: int
    epoch: int
    position: int
    padding: bool = False
    """A repeat with weight zero, which fills an epoch's last batch."""

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([_AUGMENT, self.seed, self.epoch, self.position])


@dataclass(frozen=True, kw_only=True)
class Order:
    samples: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def draws(self, step: int) -> list[Draw]:
        """The whole batch of a step, counted from 0. Any slice of it can be loaded alone.

        Every batch is full, so that compiled code and tuned kernels see one shape and batch norm sees enough samples.
        """
        epoch, batch = divmod(step, self.steps_per_epoch)
        shuffled = _shuffled(self.samples, self.seed, epoch)
        return [
            Draw(int(shuffled[position % self.samples]), self.seed, epoch, position, padding=position >= self.samples)
            for position in range(batch * self.batch_size, (batch + 1) * self.batch_size)
        ]


def in_sequence(samples: int, batch_size: int) -> Iterator[list[Draw]]:
    """Every sample once, for validation."""
    for start in range(0, samples, batch_size):
        yield [Draw(index, 0, 0, index) for index in range(start, min(start + batch_size, samples))]


@lru_cache(maxsize=2)
def _shuffled(samples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([_SHUFFLE, seed, epoch]).permutation(samples)
