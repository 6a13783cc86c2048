"""Turns a picture of any size into the square of bytes that the model sees."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

_CROP_AREA = (0.35, 1.0)
_CROP_ASPECT = 4 / 3
_SHIFT_SHARE = 1 / 16

Box = tuple[float, float, float, float]


@dataclass(frozen=True, kw_only=True)
class View:
    size: int
    augment: str = "none"
    centre: float = 1.0
    """The share of the shorter side that is kept when there is no random crop."""

    def of(self, picture: Image.Image, rng: np.random.Generator) -> np.ndarray:
        """uint8, height × width × RGB."""
        box = _random_box(picture.size, rng) if self.augment == "crop" else _centre_box(picture.size, self.centre)
        pixels = np.asarray(picture.resize((self.size, self.size), Image.Resampling.BILINEAR, box))
        return _shifted(pixels, rng) if self.augment == "shift" else pixels


def _centre_box(size: tuple[int, int], share: float) -> Box:
    (width, height), side = size, min(size) * share
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def _random_box(size: tuple[int, int], rng: np.random.Generator) -> Box:
    width, height = size
    area = width * height * rng.uniform(*_CROP_AREA)
    aspect = _CROP_ASPECT ** rng.uniform(-1, 1)
    # Clamping keeps the aspect, so that a panorama is not squeezed.
    wide = min(math.sqrt(area * aspect), width, height * aspect)
    high = min(wide / aspect, height)
    left, top = rng.uniform(0, width - wide), rng.uniform(0, height - high)
    return left, top, min(left + wide, width), min(top + high, height)


def _shifted(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    side = len(pixels)
    most = max(1, round(side * _SHIFT_SHARE))
    down, right = rng.integers(-most, most + 1, 2)
    lines = np.arange(side)
    return pixels.take(lines + down, axis=0, mode="clip").take(lines + right, axis=1, mode="clip")
