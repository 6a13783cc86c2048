"""What a data set must offer."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Unreadable:
    name: str
    cause: str


@dataclass(frozen=True)
class Sample:
    fields: dict[str, np.ndarray]
    weight: float = 1.0
    """Its share of the loss: 1 for a picture, or a text's number of tokens."""
    unreadable: Unreadable | None = None
    """Set when `fields` only hold the sample's slot, which then has weight zero."""


class Source(Protocol):
    def __len__(self) -> int: ...

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        """Called from several threads. All randomness must come from `rng`."""


def lengths_of(source: object) -> np.ndarray | None:
    """A source whose samples differ in length says so in an attribute `lengths`, one number a sample."""
    return getattr(source, "lengths", None)
