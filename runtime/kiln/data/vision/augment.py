"""Crops on the CPU or the device; and flips, color jitter, erasing, Mixup and CutMix on the device.

The filter is the one that torch uses for uint8 on the CPU, with its fixed-point weights and its rounding after each
axis. Every sum is exact in float32, so the pixels equal those of `ImageTransform.random_crop`.

timm's own class draws its random numbers within the step, which a CUDA graph could not replay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

CROP_ASPECT = 4 / 3
RANDOM_NUMBERS = 4
"""How many random numbers a sample's crop or shift uses."""
_CROP_AREA = (0.35, 1.0)
_SHIFT_FRACTION = 1 / 16

MOST_SHRINKING = 4
"""Largest downscale factor: beyond it the weights have too many bits for float32. The work grows with its square."""
WORKSPACE_BYTES = 256 * 2**20

_AUGMENT_PARAMS = 9
_ERASED_AREA = (0.02, 0.25)
_ERASED_ASPECT = 3.0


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


class Cropper:
    def __init__(self, size: int, longest: int, device: torch.device) -> None:
        """No crop has a side over `longest`."""
        self._size, self._longest = size, longest
        self._taps, self._weights = (torch.from_numpy(table).to(device) for table in _filters(longest, size))
        self._lines = torch.arange(longest, device=device)
        self._channels = torch.arange(3, device=device)
        # A GPU wants few kernels, and a CPU wants to stay within its cache.
        workspace = WORKSPACE_BYTES // (8 if device.type == "cpu" else 1)
        self._at_once = max(1, workspace // (3 * longest * (5 * longest + 8 * size)))

    def __call__(self, store: Tensor, offsets: Tensor, heights: Tensor, boxes: Tensor) -> Tensor:
        """Returns NHWC crops. `store` holds each image as width × RGB × height, and ends in `longest` spare bytes."""
        top, left, high, wide = boxes.unbind(1)
        columns = left[:, None] + torch.minimum(self._lines, wide[:, None] - 1)
        starts = (offsets + top)[:, None, None] + (3 * columns[:, :, None] + self._channels) * heights[:, None, None]
        # Every run of `longest` bytes. What a run holds below its crop gets no weight.
        runs = store.unfold(0, self._longest, 1)
        pixels = store.new_empty((len(boxes), self._size, self._size, 3))
        for at in range(0, len(boxes), self._at_once):
            part = slice(at, at + self._at_once)
            count = len(pixels[part])
            windows = runs.index_select(0, starts[part].flatten()).view(count * self._longest, -1)
            narrowed = self._resized(windows.float(), wide[part]).floor_().view(count, 3 * self._size, self._longest)
            rows = narrowed.transpose(1, 2).contiguous().view(count * self._longest, -1)
            pixels[part] = self._resized(rows, high[part]).view(count, self._size, self._size, 3)
        return pixels

    def _resized(self, lines: Tensor, lengths: Tensor) -> Tensor:
        """Each image has `longest` lines, of which the first `length` become `size`. Adding 0.5 rounds the result."""
        firsts = torch.arange(0, len(lines), self._longest, device=lines.device)
        taps = (self._taps[lengths] + firsts[:, None, None]).flatten(0, 1)
        weights = self._weights[lengths].flatten(0, 1)
        return torch.nn.functional.embedding_bag(taps, lines, mode="sum", per_sample_weights=weights).add_(0.5)


def _filters(longest: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Input length × output line × tap: which input lines are summed, and their weights."""
    lengths = np.arange(longest + 1).clip(1)[:, None]
    scale = lengths / size
    support, centers = np.maximum(scale, 1), scale * (np.arange(size) + 0.5)
    first = (centers - support + 0.5).astype(np.int32).clip(0)
    end = np.minimum((centers + support + 0.5).astype(np.int32), lengths)
    taps = first + np.arange((end - first).max(), dtype=np.int32)[:, None, None]
    weights = (1 - np.abs((taps - centers + 0.5) * (1 / support))).clip(0) * (taps < end)
    weights /= weights.sum(0)
    # As many bits as keep a length's largest weight within an int16.
    bits = (np.floor(weights.max((0, 2))[:, None] * 2.0 ** np.arange(1, 23) + 0.5) < 2**15).sum(1, keepdims=True)
    weights = np.floor(weights * 2.0**bits + 0.5) / 2.0**bits
    taps = np.minimum(taps, lengths - 1)
    return np.ascontiguousarray(np.moveaxis(taps, 0, 2)), np.ascontiguousarray(np.moveaxis(weights, 0, 2), np.float32)


@dataclass(frozen=True, kw_only=True)
class DeviceAugment:
    flip: bool = False
    jitter: float = 0.0
    erase: float = 0.0

    @property
    def augment_params(self) -> int:
        return _AUGMENT_PARAMS if self.flip or self.jitter or self.erase else 0

    def apply(self, pixels: Tensor, augment_params: Tensor, blank: Tensor) -> Tensor:
        """From uint8 to floats in [0, 255], both NCHW. `blank` is the fill color for random erasing."""
        uniform = augment_params.T[:, :, None, None, None]
        if self.flip:
            pixels = torch.where(uniform[0] < 0.5, pixels.flip(3), pixels)
        pixels = pixels.float()
        if self.jitter:
            brightness, contrast, saturation = 1 + self.jitter * (2 * uniform[1:4] - 1)
            pixels = _jittered(pixels, brightness, contrast, saturation)
        if self.erase:
            pixels = torch.where(_rectangles(pixels, uniform[4] < self.erase, *uniform[5:9]), blank, pixels)
        return pixels


def _jittered(pixels: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    """All three are linear, so they take one pass over the pixels."""
    gray = (pixels[:, 0:1] * 0.299).add_(pixels[:, 1:2], alpha=0.587).add_(pixels[:, 2:3], alpha=0.114)
    level = gray.mean((2, 3), keepdim=True) * brightness * (1 - contrast)
    rest = gray.mul_(brightness * contrast * (1 - saturation)).add_(level)
    return pixels.mul_(brightness * contrast * saturation).add_(rest).clamp_(0, 255)


def _rectangles(pixels: Tensor, chosen: Tensor, area: Tensor, aspect: Tensor, top: Tensor, left: Tensor) -> Tensor:
    area = _ERASED_AREA[0] + area * (_ERASED_AREA[1] - _ERASED_AREA[0])
    aspect = _ERASED_ASPECT ** (2 * aspect - 1)
    rows = _stretch(pixels.shape[2], (area * aspect).sqrt(), top).transpose(2, 3)
    return (chosen & rows) & _stretch(pixels.shape[3], (area / aspect).sqrt(), left)


def _stretch(count: int, length: Tensor, place: Tensor) -> Tensor:
    centers = (torch.arange(count, device=length.device) + 0.5) / count
    start = place * (1 - length)
    return (centers >= start) & (centers < start + length)


@dataclass(frozen=True)
class Mixup:
    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0

    @property
    def random_numbers(self) -> int:
        return 4 if self.mixup_alpha or self.cutmix_alpha else 0

    def params(self, uniform: np.ndarray, size: int) -> np.ndarray:
        """For each sample: the weight of its own pixels, and the top, bottom, left and right of the pasted box."""
        from scipy.special import betaincinv

        cuts = (
            uniform[:, 0] < 0.5
            if self.mixup_alpha and self.cutmix_alpha
            else np.full(len(uniform), self.cutmix_alpha > 0)
        )
        alpha = np.where(cuts, self.cutmix_alpha, self.mixup_alpha)
        ratio = betaincinv(alpha, alpha, uniform[:, 1])
        half, centers = (size * np.sqrt(1 - ratio) // 2) * cuts, np.floor(uniform[:, 2:].T * size)
        box = [(center + side * half).clip(0, size) for center in centers for side in (-1, 1)]
        return np.stack([np.where(cuts, 1, ratio), *box], 1).astype(np.float32)


def mix(pixels: Tensor, params: Tensor) -> tuple[Tensor, Tensor]:
    """Mixes each NCHW image with the one before it. Also returns the share of each result that is its own."""
    ratio, top, bottom, left, right = params.T[:, :, None, None, None]
    lines, other = torch.arange(pixels.shape[3], device=pixels.device), pixels.roll(1, 0)
    in_box = (lines[:, None] >= top) & (lines[:, None] < bottom) & (lines >= left) & (lines < right)
    share = ratio * (1 - (bottom - top) * (right - left) / pixels.shape[3] ** 2)
    return torch.lerp(other, pixels, ratio * ~in_box), share.flatten()
