"""Antialiased crops of images of any size, in tensor operations whose shapes never change.

The filter is the one that torch uses for uint8 on the CPU, with its fixed-point weights and its rounding after each
axis. Every sum is exact in float32, so the pixels equal those of `ImageTransform.random_crop`.
"""

import numpy as np
import torch
from torch import Tensor

MOST_SHRINKING = 4
"""Largest downscale factor: beyond it the weights have too many bits for float32. The work grows with its square."""
WORKSPACE_BYTES = 256 * 2**20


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
