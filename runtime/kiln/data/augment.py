"""Turns a picture of any size into the square of bytes that the model sees."""

import math
from dataclasses import dataclass

import numpy as np
import torch

_CROP_AREA = (0.35, 1.0)
_CROP_ASPECT = 4 / 3
_SHIFT_SHARE = 1 / 16

Box = tuple[int, int, int, int]
"""Top, left, height and width."""


@dataclass(frozen=True, kw_only=True)
class View:
    size: int
    augment: str = "none"
    centre: float = 1.0
    """The share of the shorter side that is kept when there is no random crop."""

    def settled(self, pixels: np.ndarray) -> np.ndarray:
        """The part of the work that is the same in every epoch. All pixels are uint8, height × width × RGB."""
        return pixels if self.augment == "crop" else self._resized(pixels, _centre_box(pixels, self.centre))

    def varied(self, settled: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.augment == "crop":
            return self._resized(settled, _random_box(settled, rng))
        return _shifted(settled, rng) if self.augment == "shift" else settled

    def _resized(self, pixels: np.ndarray, box: Box) -> np.ndarray:
        top, left, height, width = box
        # numpy does the copy, since torch would start threads for it.
        part = np.array(pixels[top : top + height, left : left + width], order="C")
        if (height, width) == (self.size, self.size):
            return part
        # On bytes in this layout, torch's filter is Pillow's, vectorised: several times as fast.
        planes = torch.from_numpy(part[None]).permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(planes, (self.size, self.size), mode="bilinear", antialias=True)
        return resized.numpy()[0].transpose(1, 2, 0)


def _centre_box(pixels: np.ndarray, share: float) -> Box:
    height, width, _ = pixels.shape
    side = max(1, round(min(height, width) * share))
    return (height - side) // 2, (width - side) // 2, side, side


def _random_box(pixels: np.ndarray, rng: np.random.Generator) -> Box:
    height, width, _ = pixels.shape
    area, aspect, down, right = rng.random(4).tolist()
    area = width * height * (_CROP_AREA[0] + area * (_CROP_AREA[1] - _CROP_AREA[0]))
    aspect = _CROP_ASPECT ** (2 * aspect - 1)
    # Clamping keeps the aspect, so that a panorama is not squeezed.
    exact = min(math.sqrt(area * aspect), width, height * aspect)
    wide, high = max(1, round(exact)), min(height, max(1, round(exact / aspect)))
    return int(down * (height - high + 1)), int(right * (width - wide + 1)), high, wide


def _shifted(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    side = len(pixels)
    most = max(1, round(side * _SHIFT_SHARE))
    down, right = rng.integers(-most, most + 1, 2)
    lines = np.arange(side)
    return pixels.take(lines + down, axis=0, mode="clip").take(lines + right, axis=1, mode="clip")
