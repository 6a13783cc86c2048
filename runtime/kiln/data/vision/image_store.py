"""Decoded images in one uint8 tensor on the device, where they are also cropped. It fills as batches are read."""

import mmap
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kiln.data.loading.batch import Batch, NewSamples
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.vision.device_crop import Cropper
from kiln.data.vision.transforms import ImageTransform, longest_crop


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
