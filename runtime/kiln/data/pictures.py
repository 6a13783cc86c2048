"""Labelled pictures as a data set."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from kiln.data.augment import View
from kiln.data.source import Sample, Unreadable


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

    def __len__(self) -> int:
        return len(self.labelled.labels)

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        stored, label = self.labelled.pictures[index], self.labelled.labels[index]
        try:
            picture = _read(stored)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many types for a damaged file
            blank = np.zeros((self.view.size, self.view.size, 3), np.uint8)
            return Sample({"pixels": blank, "labels": label}, unreadable=Unreadable(str(stored), _cause(error)))
        return Sample({"pixels": self.view.of(picture, rng), "labels": label})


def _read(stored: str | np.ndarray) -> Image.Image:
    if isinstance(stored, np.ndarray):
        return Image.fromarray(stored).convert("RGB")
    with Image.open(stored) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I;16"):  # convert() would clip it to white
            return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8)).convert("RGB")
        return picture.convert("RGB")


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not a picture"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
