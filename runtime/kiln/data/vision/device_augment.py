"""Random flips, color jitter and random erasing on the device. Each sample carries its own random numbers."""

from dataclasses import dataclass

import torch
from torch import Tensor

_AUGMENT_PARAMS = 9
_ERASED_AREA = (0.02, 0.25)
_ERASED_ASPECT = 3.0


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
