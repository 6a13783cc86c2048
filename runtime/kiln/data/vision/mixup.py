"""Mixup and CutMix on the device, with a ratio for each sample, as in timm's `elem` mode.

timm's own class draws its random numbers within the step, which a CUDA graph could not replay.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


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
