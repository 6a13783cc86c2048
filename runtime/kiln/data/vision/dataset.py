"""The dataset of labeled images, which keeps them decoded in a file or on the device."""

import mmap
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kiln.data.batch import Batch, BatchSource, Mapper, NewSamples, map_here
from kiln.data.files import key_of
from kiln.data.index import as_targets
from kiln.data.sampler import BatchIndexes, Unreadable
from kiln.data.vision.augment import RANDOM_NUMBERS, Cropper, ImageTransform, Mixup, longest_crop
from kiln.data.vision.decoding import ALL_BITS, Bits, decoded_shapes, read_image, unreadable
from kiln.files import lock_file, locked_across_forks, unlock_file
from kiln.system.machine import boot_id

_SHAPE = struct.Struct("<II")
_END, _DISABLED, _FIRST_IMAGE = 0, 1, 2
"""Slots in the table at the start of the file. The slots from _FIRST_IMAGE on hold each image's offset."""
_DISK_CHECK_SECONDS = 1.0

CLASSES = tuple("0123456789")
_BRIGHTEST = 16


@dataclass(frozen=True, kw_only=True)
class Room:
    folder: Path
    most_bytes: int
    free_bytes: int
    """Disk space that must stay free. Below half of it, the cache releases all its space."""


class PixelCache:
    """Holds the images that fit. The last process to close it deletes it; after a kill, the next run does."""

    def __init__(self, room: Room, paths: list[str], params: object) -> None:
        self._room, self._lock = room, threading.Lock()
        self._free, self._checked_at = 0, -_DISK_CHECK_SECONDS
        # Nothing is flushed, so it is valid only on this machine, until the next reboot.
        path = room.folder / f"pixels-{key_of(paths, params, boot_id())}"
        room.folder.mkdir(parents=True, exist_ok=True)
        self._pixels, self._table_bytes = (
            os.open(path, os.O_RDWR | os.O_CREAT, 0o666),
            8 * (_FIRST_IMAGE + len(paths)),
        )
        lock_file(self._pixels, shared=True, wait=True)
        if not os.fstat(self._pixels).st_nlink:
            raise FileNotFoundError(f"{path} was being removed")
        # A separate file, since flock and POSIX locks conflict on NFS.
        self._write_lock = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        os.posix_fallocate(self._pixels, 0, self._table_bytes)  # or a full disk would be SIGBUS
        self._table = memoryview(mmap.mmap(self._pixels, self._table_bytes)).cast("q")

    def get(self, index: int) -> np.ndarray | None:
        self._check_disk()
        if not (offset := self._table[_FIRST_IMAGE + index]):
            return None
        # Read, not mapped: the file may be emptied at any moment.
        head = os.pread(self._pixels, _SHAPE.size, offset)
        if len(head) < _SHAPE.size or self._table[_DISABLED]:
            return None
        pixels = np.empty((*_SHAPE.unpack(head), 3), np.uint8)
        count = os.preadv(self._pixels, [pixels.data], offset + _SHAPE.size)
        return pixels if count == pixels.nbytes and not self._table[_DISABLED] else None

    def put(self, index: int, pixels: np.ndarray) -> None:
        size = _SHAPE.size + pixels.nbytes
        with suppress(OSError):
            offset = self._reserve(size)
            parts: list[bytes | memoryview] = [_SHAPE.pack(*pixels.shape[:2]), np.ascontiguousarray(pixels).data]
            if offset is not None and os.pwritev(self._pixels, parts, offset) == size:
                self._table[_FIRST_IMAGE + index] = offset

    def close(self) -> None:
        os.close(self._write_lock)
        unlock_file(self._pixels)
        os.close(self._pixels)
        drop_unused(self._room.folder)

    def _reserve(self, size: int) -> int | None:
        with self._lock, locked_across_forks(self._write_lock):
            offset = self._table[_END]
            fits = offset + size <= self._room.most_bytes and self._free - size >= self._room.free_bytes
            if taken := fits and not self._table[_DISABLED]:
                self._table[_END], self._free = offset + size, self._free - size
        return self._table_bytes + offset if taken else None

    def _check_disk(self) -> None:
        if time.monotonic() - self._checked_at >= _DISK_CHECK_SECONDS:
            self._checked_at, disk = time.monotonic(), os.fstatvfs(self._pixels)
            self._free = disk.f_bavail * disk.f_frsize
            if self._free < self._room.free_bytes / 2:
                self._table[_DISABLED] = 1
                os.ftruncate(self._pixels, self._table_bytes)


def drop_unused(folder: Path) -> None:
    for path in folder.glob("pixels-" + "[0-9a-f]" * 32):
        with suppress(OSError), path.open("r+b") as file:
            if lock_file(file):
                path.with_suffix(".lock").unlink(missing_ok=True)
                path.unlink()


class ImageStore:
    def __init__(
        self, transform: ImageTransform, shapes: np.ndarray, device: torch.device, read: Callable[[BatchIndexes], Batch]
    ) -> None:
        """`shapes` are the heights and widths to make room for. `read` gives a batch once the store is freed."""
        self.seen = 0
        """How many images have been stored, or found unreadable."""
        self._was_seen = np.zeros(len(shapes), bool)
        self._transform, self._read = transform, read
        self._room = 3 * shapes.prod(1)
        self._offsets = np.cumsum(self._room) - self._room
        self._longest = longest_crop(shapes)
        self._cropper = Cropper(transform.size, self._longest, device) if transform.augment == "crop" else None
        self._lines = torch.arange(transform.size, device=device)
        self._pixels: Tensor | None = torch.empty(self._room.sum() + self._longest, dtype=torch.uint8, device=device)
        # Shared memory, so that forked workers see later writes. One int64 per image makes each write atomic.
        self._shapes = np.frombuffer(mmap.mmap(-1, 8 * len(shapes)), np.int64)
        self._is_freed = np.frombuffer(mmap.mmap(-1, 1), bool)

    @property
    def is_freed(self) -> bool:
        return bool(self._is_freed[0])

    @property
    def is_full(self) -> bool:
        return self.seen == len(self._room) and not self.is_freed

    def free(self) -> None:
        self._is_freed[0] = True
        self._pixels = self._cropper = None

    def has(self, indexes: np.ndarray) -> np.ndarray:
        return self._shapes[indexes] > 0

    def shapes_of(self, indexes: np.ndarray) -> np.ndarray:
        """Zeros for an image that is not stored."""
        return self._shapes[indexes].view(np.int32).reshape(-1, 2).astype(np.int64)

    def has_room_for(self, indexes: np.ndarray, shapes: np.ndarray) -> bool:
        """A file may have changed since its header was read."""
        return bool((3 * shapes.prod(1) <= self._room[indexes]).all()) and longest_crop(shapes) <= self._longest

    def addresses(self, indexes: np.ndarray, shapes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """The field `address`, which `gather` turns into `pixels`. An image with no height is blank."""
        return np.concatenate([self._offsets[indexes, None], shapes[:, :1], boxes], axis=1)

    def receive(self, batch: Batch) -> Batch:
        if (new := batch.new_samples) is None:
            return batch
        if self._pixels is None:
            return replace(self._read(new.sampled), total_weight=batch.total_weight, samples=batch.samples)
        if new.content is not None and not self.has(new.indexes).all():
            self._write(self._pixels, new, new.content.to(self._pixels.device, non_blocking=True))
            self._shapes[new.indexes] = new.shapes.astype(np.int32).view(np.int64)[:, 0]
        if not self.is_full:
            self.seen += len(np.unique(new.sampled.indexes[~self._was_seen[new.sampled.indexes]]))
            self._was_seen[new.sampled.indexes] = True
        return replace(batch, new_samples=None)

    def gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        assert self._pixels is not None
        fields = dict(tensors)
        address, size = fields.pop("address"), self._transform.size
        offsets, heights, boxes = address[:, 0], address[:, 1], address[:, 2:]
        if self._cropper:
            pixels = self._cropper(self._pixels, offsets, heights, boxes)
        elif self._transform.augment == "shift":
            rows, columns = (boxes[:, :2, None] + self._lines).clamp_(0, size - 1).unbind(1)
            numbers = offsets // (3 * size * size)
            pixels = self._squares(self._pixels)[numbers[:, None, None], rows[:, :, None], columns[:, None, :]]
        else:
            pixels = self._squares(self._pixels).index_select(0, offsets // (3 * size * size))
        return fields | {"pixels": pixels.mul_((heights > 0)[:, None, None, None])}

    def _write(self, pixels: Tensor, new: NewSamples, content: Tensor) -> None:
        if not self._cropper:
            squares, numbers = self._squares(pixels), torch.from_numpy(new.indexes).to(pixels.device, non_blocking=True)
            squares.index_copy_(0, numbers, content.view(-1, *squares.shape[1:]))
            return
        images = content.split((3 * new.shapes.prod(1)).tolist())
        for image, offset, height in zip(
            images, self._offsets[new.indexes].tolist(), new.shapes[:, 0].tolist(), strict=True
        ):
            # Column by column, since the width is resized first.
            pixels[offset : offset + len(image)].view(-1, height).copy_(image.view(height, -1).T)

    def _squares(self, pixels: Tensor) -> Tensor:
        return pixels[: -self._longest].view(-1, self._transform.size, self._transform.size, 3)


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


def load_digits() -> LabeledImages:
    from sklearn import datasets

    digits = datasets.load_digits()
    pixels = np.round(digits.images * 255 / _BRIGHTEST).astype(np.uint8)
    headers = np.tile([*pixels.shape[1:], False], (len(pixels), 1))
    return LabeledImages(list(pixels[..., None].repeat(3, axis=3)), digits.target.astype(np.int64), headers)
