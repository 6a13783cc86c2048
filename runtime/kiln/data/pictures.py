"""Labelled pictures as a data set."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from kiln.data.augment import View
from kiln.data.decoding import read_picture, unreadable
from kiln.data.source import Sample


@dataclass(frozen=True)
class Labelled:
    pictures: Sequence[str | np.ndarray]
    """Paths, or pixels that are already in memory."""
    labels: np.ndarray

    def subset(self, indexes: Iterable[int]) -> "Labelled":
        chosen = list(indexes)
        return Labelled([self.pictures[index] for index in chosen], self.labels[chosen])


@dataclass(frozen=True)
class PictureSource:
    labelled: Labelled
    view: View
    dice: int = 0
    """How many random numbers each sample takes along, for what is done to it on the device."""

    def __len__(self) -> int:
        return len(self.labelled.labels)

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        stored, fields = self.labelled.pictures[index], {"labels": self.labelled.labels[index]}
        if self.dice:
            fields["dice"] = rng.random(self.dice, np.float32)
        try:
            picture = Image.fromarray(stored).convert("RGB") if isinstance(stored, np.ndarray) else read_picture(stored)
        except Exception as error:
            blank = np.zeros((self.view.size, self.view.size, 3), np.uint8)
            return Sample(fields | {"pixels": blank}, unreadable=unreadable(str(stored), error))
        return Sample(fields | {"pixels": self.view.of(picture, rng)})
