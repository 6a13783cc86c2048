"""Crops and resizes an image of any size to the square uint8 input of the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

CROP_ASPECT = 4 / 3
RANDOM_NUMBERS = 4
"""How many random numbers a sample's crop or shift uses."""
_CROP_AREA = (0.35, 1.0)
_SHIFT_FRACTION = 1 / 16


@dataclass(frozen=True, kw_only=True)
class ImageTransform:
    size: int
    augment: str = "none"
    center: float = 1.0
    """The fraction of the shorter side that is kept when there is no random crop."""

    def preprocess(self, pixels: np.ndarray) -> np.ndarray:
        """The part of the work that is the same in every epoch. All pixels are uint8, height × width × RGB."""
        return pixels if self.augment == "crop" else self._resized(pixels, *_center_box(pixels, self.center))

    def boxes(self, shapes: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Top, left, height and width for each preprocessed image. A shifted box extends past the edge."""
        if self.augment == "crop":
            return _random_boxes(*shapes.T, *uniform.T)
        most = max(1, round(self.size * _SHIFT_FRACTION)) if self.augment == "shift" else 0
        return np.concatenate([(uniform[:, :2] * (2 * most + 1)).astype(np.int64) - most, shapes], axis=1)

    def random_crop(self, preprocessed: np.ndarray, box: Sequence[int]) -> np.ndarray:
        """Applies a box from `boxes` to one image, on the CPU."""
        if self.augment == "none":
            return preprocessed
        top, left, height, width = box
        if self.augment == "crop":
            return self._resized(preprocessed, top, left, height, width)
        lines = np.arange(self.size)
        return preprocessed.take(lines + top, axis=0, mode="clip").take(lines + left, axis=1, mode="clip")

    def _resized(self, pixels: np.ndarray, top: int, left: int, height: int, width: int) -> np.ndarray:
        # numpy does the copy, since torch would start threads for it.
        part = np.array(pixels[top : top + height, left : left + width], order="C")
        if (height, width) == (self.size, self.size):
            return part
        # For channels-last uint8, torch uses a vectorized version of Pillow's filter, which is several times as fast.
        planes = torch.from_numpy(part[None]).permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(planes, (self.size, self.size), mode="bilinear", antialias=True)
        return resized.numpy()[0].transpose(1, 2, 0)


def longest_crop(shapes: np.ndarray) -> int:
    """The longest side that a random crop of these images can have, in either orientation."""
    return int(np.minimum(shapes.max(1), np.ceil(shapes.min(1) * CROP_ASPECT)).max())


def _center_box(pixels: np.ndarray, fraction: float) -> tuple[int, int, int, int]:
    height, width, _ = pixels.shape
    side = max(1, round(min(height, width) * fraction))
    return (height - side) // 2, (width - side) // 2, side, side


def _random_boxes(
    height: np.ndarray, width: np.ndarray, area: np.ndarray, aspect: np.ndarray, down: np.ndarray, right: np.ndarray
) -> np.ndarray:
    area = width * height * (_CROP_AREA[0] + area * (_CROP_AREA[1] - _CROP_AREA[0]))
    aspect = CROP_ASPECT ** (2 * aspect - 1)
    # Clamping keeps the aspect, so that a panorama is not squeezed.
    exact = np.minimum(np.sqrt(area * aspect), np.minimum(width, height * aspect))
    wide, high = np.maximum(1, np.rint(exact)), np.minimum(height, np.maximum(1, np.rint(exact / aspect)))
    return np.stack([down * (height - high + 1), right * (width - wide + 1), high, wide], 1).astype(np.int64)
