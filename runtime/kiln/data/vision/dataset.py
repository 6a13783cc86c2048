"""The dataset of labeled images."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import torch

from kiln.data.index import as_targets
from kiln.data.loading.batch import Batch, BatchSource, Mapper, NewSamples, map_here
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.loading.source import Unreadable
from kiln.data.vision.decoding import ALL_BITS, Bits, decoded_shapes, read_image, unreadable
from kiln.data.vision.image_store import ImageStore
from kiln.data.vision.mixup import Mixup
from kiln.data.vision.pixel_cache import PixelCache, Room
from kiln.data.vision.transforms import RANDOM_NUMBERS, ImageTransform


@dataclass(frozen=True)
class LabeledImages:
    images: Sequence[str | np.ndarray]
    """Paths, or pixels that are already in memory."""
    labels: np.ndarray
    headers: np.ndarray | None = None
    """A row from `read_header` for each image. Without them the images cannot be kept on the device."""
    bits: Bits = ALL_BITS

    def subset(self, indexes: Iterable[int]) -> "LabeledImages":
        chosen = list(indexes)
        headers = None if self.headers is None else self.headers[chosen]
        return LabeledImages([self.images[index] for index in chosen], self.labels[chosen], headers, self.bits)


@dataclass
class ImageSource(BatchSource):
    """The model gets the same pixels with or without the disk cache and the device store."""

    data: LabeledImages
    view: ImageTransform
    augment_params: int = 0
    """How many random numbers each sample carries for augmentation on the device."""
    shortest: int | None = None
    """Larger images are downscaled while decoding, but keep a shorter side of at least this length."""
    mixup: Mixup = field(default_factory=Mixup)
    store: ImageStore | None = field(default=None, init=False)
    _cache: PixelCache | None = field(default=None, init=False)
    _caches_beside_store: bool = field(default=False, init=False)

    def __len__(self) -> int:
        return len(self.data.labels)

    @property
    def reads_files(self) -> bool:
        return isinstance(self.data.images[0], str)

    def stored_shapes(self) -> np.ndarray | None:
        """Each image's height and width before its random crop."""
        return None if self.data.headers is None else self._shapes(np.arange(len(self)))

    def open_store(self, device: torch.device) -> None:
        shapes = self.stored_shapes()
        assert shapes is not None
        self.store = ImageStore(self.view, shapes, device, self.load_batch)

    @contextmanager
    def caching(self, room: Room, *, beside_store: bool = False) -> Iterator[None]:
        """Uses a disk cache if one can be created. With `beside_store`, it also caches on-device images."""
        self._caches_beside_store = beside_store
        with suppress(OSError):
            self._cache = PixelCache(room, list(map(str, self.data.images)), (self.view, self.shortest, self.data.bits))
        try:
            yield
        finally:
            cache, self._cache = self._cache, None
            if cache:
                cache.close()

    def load_batch(self, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        store = self.store
        on_device = self._for_store(store, sampled, mapper) if store and not store.is_freed else None
        return on_device or self.load_on_host(sampled, mapper)

    def load_on_host(self, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        uniform, size = self._uniform(sampled), self.view.size
        pixels = np.empty((len(sampled), size, size, 3), np.uint8)
        shapes = self._shapes(sampled.indexes)
        boxes = self.view.boxes(shapes, uniform[:, :RANDOM_NUMBERS]).tolist()

        def load(place: int) -> Unreadable | None:
            image = self._preprocessed(int(sampled.indexes[place]), keep=True)
            if isinstance(image, Unreadable):
                pixels[place] = 0
                return image
            if image.shape[:2] != tuple(shapes[place].tolist()):  # EXIF rotation is not in the indexed header
                rotated = np.array([image.shape[:2]])
                boxes[place] = self.view.boxes(rotated, uniform[[place], :RANDOM_NUMBERS])[0].tolist()
            pixels[place] = self.view.random_crop(image, boxes[place])
            return None

        failures = mapper(load, range(len(sampled)))
        readable = np.array([failure is None for failure in failures])
        return self._batch(sampled, uniform, {"pixels": pixels}, readable, failures)

    def _for_store(self, store: ImageStore, sampled: BatchIndexes, mapper: Mapper) -> Batch | None:
        shapes, uniform = store.shapes_of(sampled.indexes), self._uniform(sampled)
        new, found = NewSamples(sampled), []
        if not shapes.all():
            lacking = shapes[:, 0] == 0
            wanted, places = np.unique(sampled.indexes[lacking], return_inverse=True)
            found = mapper(lambda index: self._preprocessed(index, keep=self._caches_beside_store), wanted.tolist())
            sides = np.array([(0, 0) if isinstance(each, Unreadable) else each.shape[:2] for each in found])
            shapes[lacking], was_read = sides[places], sides[:, 0] > 0
            if images := [each.reshape(-1) for each in found if not isinstance(each, Unreadable)]:
                new = NewSamples(sampled, wanted[was_read], sides[was_read], torch.from_numpy(np.concatenate(images)))
                if not store.has_room_for(new.indexes, new.shapes):
                    return None
        boxes = self.view.boxes(np.maximum(shapes, 1), uniform[:, :RANDOM_NUMBERS])
        fields = {"address": store.addresses(sampled.indexes, shapes, boxes)}
        return self._batch(sampled, uniform, fields, shapes[:, 0] > 0, found, new)

    def _shapes(self, indexes: np.ndarray) -> np.ndarray:
        if self.view.augment != "crop" or self.data.headers is None:
            return np.full((len(indexes), 2), self.view.size)
        return decoded_shapes(self.data.headers[indexes], self.shortest if self.reads_files else None)

    def _uniform(self, sampled: BatchIndexes) -> np.ndarray:
        if self.view.augment == "none" and not self.augment_params and not self.mixup.random_numbers:
            return np.zeros((len(sampled), RANDOM_NUMBERS))
        return sampled.uniform(RANDOM_NUMBERS + self.augment_params + self.mixup.random_numbers)

    def _batch(
        self,
        sampled: BatchIndexes,
        uniform: np.ndarray,
        fields: dict[str, np.ndarray],
        readable: np.ndarray,
        found: list[object],
        new: NewSamples | None = None,
    ) -> Batch:
        fields["labels"], end = as_targets(self.data.labels[sampled.indexes]), RANDOM_NUMBERS + self.augment_params
        if self.augment_params:
            fields["augment_params"] = uniform[:, RANDOM_NUMBERS:end].astype(np.float32)
        if self.mixup.random_numbers:
            fields["mix_params"] = self.mixup.params(uniform[:, end:], self.view.size)
        failures = tuple(each for each in found if isinstance(each, Unreadable))
        return Batch.of(fields, readable & ~sampled.padding, failures, new)

    def _preprocessed(self, index: int, *, keep: bool) -> np.ndarray | Unreadable:
        if self._cache and (pixels := self._cache.get(index)) is not None:
            return pixels
        stored = self.data.images[index]
        try:
            decoded = stored if isinstance(stored, np.ndarray) else read_image(stored, self.shortest, self.data.bits)
        except Exception as error:
            return unreadable(str(stored), error)
        pixels = self.view.preprocess(decoded)
        if self._cache and keep:
            self._cache.put(index, pixels)
        return pixels


def stores_of(*datasets: object) -> list[ImageStore]:
    return [source.store for source in image_sources(*datasets) if source.store and not source.store.is_freed]


def image_sources(*datasets: object) -> list[ImageSource]:
    return [dataset for dataset in datasets if isinstance(dataset, ImageSource)]
