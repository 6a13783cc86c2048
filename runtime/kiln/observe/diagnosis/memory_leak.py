"""Detects a memory leak: steady growth, as opposed to a cache that fills once or usage that fluctuates."""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from kiln.observe.events import Warned
from kiln.observe.formatting import format_duration
from kiln.system.checks.finding import size

_WINDOWS = 10
_READINGS_IN_A_WINDOW = (1, 4, 16, 64, 256, 1024, 4096)
"""A fast leak shows in short windows. A slow one stands out from the noise only in long ones."""
_LEAST_GROWTH = 64 * 2**20

GPU, PROCESS, WORKERS = "on the GPU", "in the training process", "in the data loader workers"
COMMAND = "in the command's processes"
_KEPT_TENSORS = "look for a list, a sum or a cache that keeps each step's tensors; store `.item()` instead."
_FIXES = {
    GPU: f"no allocator setting helps: {_KEPT_TENSORS}",
    PROCESS: _KEPT_TENSORS,
    WORKERS: "look for something that the dataset keeps per sample, such as an unbounded cache.",
}


@dataclass(frozen=True)
class Growth:
    first_step: int
    last_step: int
    grown_bytes: int


class Trend:
    def __init__(self) -> None:
        self._floors = [_Floors(readings) for readings in _READINGS_IN_A_WINDOW]

    def add(self, step: int, used_bytes: int) -> Growth | None:
        return next(filter(None, [floors.add(step, used_bytes) for floors in self._floors]), None)


class _Floors:
    """Tracks the minimum usage in each window, which excludes memory that a step frees again."""

    def __init__(self, readings: int) -> None:
        self._readings, self._count = readings, 0
        self._lowest = (0, 0)
        self._floors: deque[tuple[int, int]] = deque(maxlen=_WINDOWS)

    def add(self, step: int, used_bytes: int) -> Growth | None:
        self._lowest = min(self._lowest, (used_bytes, step)) if self._count else (used_bytes, step)
        self._count = (self._count + 1) % self._readings
        if self._count:
            return None
        self._floors.append(self._lowest)
        (first, first_step), (last, last_step) = self._floors[0], self._floors[-1]
        if len(self._floors) < _WINDOWS or last - first < _LEAST_GROWTH:
            return None
        # Growth that slows down is warmup, not a leak.
        least_rise = (last - first) / (_WINDOWS - 1) / 2
        is_steady = all(later[0] - earlier[0] >= least_rise for earlier, later in pairwise(self._floors))
        return Growth(first_step, last_step, last - first) if is_steady else None


def leak_warning(place: str, growth: Growth, *, step: int, steps: int, free_bytes: int) -> Warned:
    per_step = growth.grown_bytes / (growth.last_step - growth.first_step)
    full_at = step + int(max(0, free_bytes) / per_step)
    outlook = (
        f"it runs out near step {full_at:,} of {steps:,}" if full_at <= steps else "the run ends before it runs out"
    )
    since = f"{size(growth.grown_bytes)} from step {growth.first_step:,} to {growth.last_step:,}"
    return Warned(cause=f"memory is leaking {place}: it grew steadily, by {since}; {outlook}.", fix=_FIXES[place])


def growth_warning(place: str, growth: Growth, *, free_bytes: int) -> Warned:
    """For a command, whose `growth` is over seconds. Seen from outside, loading a dataset looks the same as a leak."""
    seconds = growth.last_step - growth.first_step
    left = format_duration(max(0, free_bytes) * seconds / growth.grown_bytes)
    grown = f"{size(growth.grown_bytes)} in {format_duration(seconds)}"
    cause = f"memory is growing steadily {place}, by {grown}; at that rate it runs out in {left}."
    return Warned(cause=cause, fix=f"unless it is still loading its data or model, {_KEPT_TENSORS}")
