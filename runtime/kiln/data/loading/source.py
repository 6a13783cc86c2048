"""The interface that the data loader expects of a dataset."""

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
