"""Labelled pictures as a data set."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from kiln.data.augment import View
from kiln.data.decoding import read_picture, unreadable
from kiln.data.pixel_cache import PixelCache, Room
from kiln.data.source import Sample


@dataclass(frozen=True)
class Labelled:
    pictures: Sequence[str | np.ndarray]
    """Paths, or pixels that are already in memory."""
    labels: np.ndarray

    def subset(self, indexes: Iterable[int]) -> "Labelled":
        chosen = list(indexes)
        return Labelled([self.pictures[index] for index in chosen], self.labels[chosen])


@dataclass
class PictureSource:
    labelled: Labelled
    view: View
    dice: int = 0
    """How many random numbers each sample takes along, for what is done to it on the device."""
    shortest: int | None = None
    """Larger pictures shrink towards this side as they are decoded."""
    _cache: PixelCache | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.labelled.labels)

    @property
    def reads_files(self) -> bool:
        return isinstance(self.labelled.pictures[0], str)

    @contextmanager
    def caching(self, room: Room) -> Iterator[None]:
        """Samples are the same with it and without, so a cache that cannot be made is simply not used."""
        with suppress(OSError):
            self._cache = PixelCache(room, list(map(str, self.labelled.pictures)), (self.view, self.shortest))
        try:
            yield
        finally:
            cache, self._cache = self._cache, None
            if cache:
                cache.close()

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        fields = {"labels": self.labelled.labels[index]}
        if self.dice:
            fields["dice"] = rng.random(self.dice, np.float32)
        pixels = self._cache.get(index) if self._cache else None
        if pixels is None:
            stored = self.labelled.pictures[index]
            try:
                decoded = stored if isinstance(stored, np.ndarray) else read_picture(stored, self.shortest)
            except Exception as error:
                blank = np.zeros((self.view.size, self.view.size, 3), np.uint8)
                return Sample(fields | {"pixels": blank}, unreadable=unreadable(str(stored), error))
            pixels = self.view.settled(decoded)
            if self._cache:
                self._cache.put(index, pixels)
        return Sample(fields | {"pixels": self.view.varied(pixels, rng)})
