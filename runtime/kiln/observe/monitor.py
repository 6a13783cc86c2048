"""Samples resource usage during training, and warns of a starved GPU, a memory leak or memory pressure."""

import multiprocessing
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import psutil

from kiln.errors import size
from kiln.observe.events import Event, Measured, Planned, Started, Stepped, Stream, Validated, Warned
from kiln.observe.terminal import format_duration
from kiln.plan import Plan
from kiln.system.usage import GpuMonitor, GpuUsage, Usage, own_memory_bytes, read_usage

_LEAST_SECONDS, _LEAST_STEPS = 10, 30
_WAITING = 0.3
_SECONDS_FROM_OUTSIDE = 60
_UNUSED = 0.02
_BUSY, _IDLE = 0.85, 0.3
_LONG_WAIT, _HARDLY_BUSY = 0.1, 0.7
"""They name a bottleneck, which takes less than a warning does."""

_WINDOWS = 10
_READINGS_IN_A_WINDOW = (1, 4, 16, 64, 256, 1024, 4096)
"""A fast leak shows in short windows. A slow one stands out from the noise only in long ones."""
_LEAST_GROWTH = 64 * 2**20

GPU, PROCESS, WORKERS = "on the GPU", "in the training process", "in the data loader workers"
COMMAND_MEMORY = "in the command's processes"
_KEPT_TENSORS = "look for a list, a sum or a cache that keeps each step's tensors; store `.item()` instead."
_FIXES = {
    GPU: f"no allocator setting helps: {_KEPT_TENSORS}",
    PROCESS: _KEPT_TENSORS,
    WORKERS: "look for something that the dataset keeps per sample, such as an unbounded cache.",
}

_UNUSED_OF_GPU, _UNUSED_OF_PEAK = 0.2, 0.25
_NEARLY_FULL = 0.9
_LESS_MEMORY = "lower --workers, --prefetch or --micro-batch-size, or give the container more memory."

_SECONDS_BETWEEN_READINGS = 0.25
_MOST_SECONDS_BETWEEN_RECORDS = 10
_SECONDS_FOR_A_VERDICT = 5
"""The driver is polled every two seconds, and its first reading is from before the first step."""


@dataclass
class StepWindow:
    """A window of training steps, excluding the validations between them."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    utilizations: list[float] = field(default_factory=list)

    @property
    def is_long_enough(self) -> bool:
        return self.steps >= _LEAST_STEPS and self.seconds >= _LEAST_SECONDS


def idle_gpu_warning(window: StepWindow, *, on_gpu: bool, data_advice: str) -> Warned | None:
    """`data_advice` is the fix for a data loading bottleneck."""
    waiting = min(1, window.waited / window.seconds)
    busy = fmean(window.utilizations) if window.utilizations else None
    span = f"of the last {window.seconds:.0f} s"
    # The loop runs ahead of the GPU, so it can wait for data while the GPU is still busy.
    if waiting > _WAITING and (busy is None or busy < _BUSY):
        cause = f"the {'GPU' if on_gpu else 'CPU'} is starved: the loop waited for data {waiting:.0%} {span}."
        return Warned(cause=cause, fix=f"{data_advice}.")
    if busy is not None and busy < _IDLE:
        cause = f"the GPU is starved: it was busy {busy:.0%} {span}, although data loading kept up."
        fix = "raise --batch-size, remove `.item()` and `.cpu()` from the training step, or rent a smaller GPU."
        return Warned(cause=cause, fix=fix)
    return None


def bottleneck(waiting: float, busy: float | None, advice: dict[str, str], *, on_gpu: bool) -> dict[str, object]:
    """`waiting` is the share of the time spent waiting for data, and `busy` the GPU's utilization."""
    # The loop runs ahead of the GPU, so it can wait while the GPU still has work.
    if waiting > _LONG_WAIT and (busy or 0) < _BUSY:
        by = "data"
    else:
        by = "host" if busy is not None and busy < _HARDLY_BUSY else "compute"
    of_gpu = {"gpu_utilization": busy} if on_gpu else {}
    return {"by": by, "data_wait_share": round(waiting, 4), **of_gpu, "advice": advice[by]}


class GpuWindow:
    """The utilization of a command's GPUs, which is all that can be seen of it from outside."""

    def __init__(self, began: float) -> None:
        self._began, self.seconds = began, 0.0
        self.utilizations: dict[int, list[float]] = {}

    def add(self, now: float, gpus: tuple[GpuUsage, ...]) -> None:
        self.seconds = now - self._began
        for gpu in gpus:
            if gpu.utilization is not None:
                self.utilizations.setdefault(gpu.index, []).append(gpu.utilization)

    @property
    def is_long_enough(self) -> bool:
        return self.seconds >= _SECONDS_FROM_OUTSIDE


def unused_gpu_warning(window: GpuWindow) -> Warned | None:
    busy = {index: fmean(readings) for index, readings in window.utilizations.items()}
    most, span = max(busy.values(), default=1), f"the last {window.seconds:.0f} s"
    if most < _UNUSED:
        fix = "unless it is still downloading or preparing data, check that it moves its model to the GPU."
        return Warned(cause=f"the GPU is idle: the command has not used it in {span}.", fix=fix)
    if most < _IDLE:
        fix = "give the DataLoader more workers, raise the batch size, or rent a smaller GPU."
        return Warned(cause=f"the GPU is starved: it was busy {most:.0%} of {span}.", fix=fix)
    if idle := [str(index) for index, share in busy.items() if share < _UNUSED]:
        cause = f"{len(idle)} of {len(busy)} GPUs ({', '.join(idle)}) were idle for {span}."
        return Warned(cause=cause, fix="start one process per GPU, as --torchrun does, or rent fewer GPUs.")
    return None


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


@dataclass(frozen=True, kw_only=True)
class GpuMemory:
    """As torch's CUDA allocator reports it."""

    allocated_bytes: int
    peak_bytes: int
    reserved_bytes: int
    limit_bytes: int
    graph_bytes: int = 0
    """What CUDA graphs have reserved. They use it all the time, though the allocator counts it as free."""


def fragmentation_warning(memory: GpuMemory, allocator: str) -> Warned | None:
    """Compares with the peak, since between steps any healthy run has freed most of what a step needs."""
    unused = memory.reserved_bytes - memory.graph_bytes - memory.peak_bytes
    if unused <= max(_UNUSED_OF_GPU * memory.limit_bytes, _UNUSED_OF_PEAK * memory.peak_bytes):
        return None
    cause = (
        f"GPU memory is fragmented: torch has reserved {size(memory.reserved_bytes)} "
        f"of {size(memory.limit_bytes)}, but has allocated at most {size(memory.peak_bytes)}."
    )
    collect = "garbage_collection_threshold:0.8"
    if re.search(r"expandable_segments: *True", allocator):
        return Warned(cause=cause, fix=f"add --allocator expandable_segments:True,{collect}, and use fewer shapes.")
    fallback = f"if the GPU does not support that, use --allocator max_split_size_mb:128,{collect}"
    return Warned(cause=cause, fix=f"add --allocator expandable_segments:True; {fallback}.")


def memory_pressure_warning(usage: Usage, fix: str = _LESS_MEMORY) -> Warned | None:
    if usage.memory_bytes <= _NEARLY_FULL * usage.memory_limit_bytes:
        return None
    used = f"{size(usage.memory_bytes)} of {size(usage.memory_limit_bytes)}"
    return Warned(
        cause=f"the container's memory is nearly full, at {used}; when it is full, the kernel kills the run.",
        fix=fix,
    )


class Monitor:
    def __init__(
        self,
        emit: Callable[[Event], None],
        gpu_monitor: GpuMonitor,
        *,
        gpu_uuid: str | None,
        gpu_memory: Callable[[], GpuMemory | None],
        data_advice: Callable[[Plan], str],
        on_memory_pressure: Callable[[], None],
        stored_images: Callable[[], int] = lambda: 0,
    ) -> None:
        """`gpu_uuid` is the UUID of this rank's GPU. `stored_images` counts the images cached on the device."""
        self._stored_images, self._stored_before = stored_images, 0
        self._emit, self._gpu_monitor, self._own_gpu, self._gpu_memory = emit, gpu_monitor, gpu_uuid, gpu_memory
        self._data_advice, self._on_memory_pressure = data_advice, on_memory_pressure
        self._steps, self._allocator, self._advice = 0, "", ""
        self._trends: dict[str, Trend] = defaultdict(Trend)
        self._window, self._last_step_at = StepWindow(), 0.0
        self._next_reading = self._next_record = 0.0
        self._between_records = 1.0
        self._warned: set[str] = set()
        self._utilizations: Counter[float] = Counter()
        self._first_reading_at = 0.0

    def handle(self, event: Event) -> None:
        match event:
            case Stepped():
                self._time(event)
                if event.time >= self._next_reading:
                    self._next_reading = event.time + _SECONDS_BETWEEN_READINGS
                    self._read(event)
            case Validated():
                self._last_step_at = 0.0
            case Started():
                self._steps = event.steps
            case Planned():
                self._allocator, self._advice = str(event.plan.allocator.value), self._data_advice(event.plan)

    def close(self) -> None:
        """The caller owns the GPU monitor, and closes it."""

    def gpu_utilization(self) -> float | None:
        """The median during training steps. None if the driver does not report it, or it is too early to tell."""
        if not self._utilizations or self._next_reading - self._first_reading_at < _SECONDS_FOR_A_VERDICT:
            return None
        return median(self._utilizations.elements())

    def _time(self, step: Stepped) -> None:
        window = self._window
        if self._last_step_at:
            window.steps += 1
            window.seconds += step.time - self._last_step_at
            window.waited += step.data_wait_seconds
        self._last_step_at = step.time
        if window.is_long_enough:
            self._window = StepWindow()
            if self._steps - step.step > window.steps:  # or it is too late to do anything
                on_gpu = self._own_gpu is not None
                self._warn_once("starved", idle_gpu_warning(window, on_gpu=on_gpu, data_advice=self._advice))

    def _read(self, step: Stepped) -> None:
        memory, gpus = self._gpu_memory(), self._gpu_monitor.latest()
        busy = [each.utilization for each in gpus if each.uuid == self._own_gpu and each.utilization is not None]
        self._window.utilizations += busy
        self._utilizations.update(busy)
        self._first_reading_at = self._first_reading_at or step.time
        # On a CPU, a filling image cache looks like a leak.
        if (stored := self._stored_images()) != self._stored_before:
            self._stored_before, self._trends[PROCESS] = stored, Trend()
        self._follow(PROCESS, step.step, own_memory_bytes())
        if workers := _memory_of_workers():
            self._follow(WORKERS, step.step, workers)
        if memory:
            self._follow(GPU, step.step, memory.allocated_bytes, free_bytes=memory.limit_bytes - memory.peak_bytes)
            self._warn_once("fragmented", fragmentation_warning(memory, self._allocator))
        if step.time >= self._next_record:
            self._record(step, memory)

    def _follow(self, place: str, step: int, used_bytes: int, *, free_bytes: int | None = None) -> None:
        if place not in self._warned and (growth := self._trends[place].add(step, used_bytes)):
            if free_bytes is None:
                free_bytes = (usage := read_usage()).memory_limit_bytes - usage.memory_bytes
            self._warn_once(place, leak_warning(place, growth, step=step, steps=self._steps, free_bytes=free_bytes))

    def _record(self, step: Stepped, memory: GpuMemory | None) -> None:
        # Often at first, so that a short run has a curve too.
        self._next_record = step.time + self._between_records
        self._between_records = min(2 * self._between_records, _MOST_SECONDS_BETWEEN_RECORDS)
        usage = read_usage(self._gpu_monitor.latest())
        allocated, reserved = (memory.peak_bytes, memory.reserved_bytes) if memory else (None, None)
        self._emit(Measured(step=step.step, usage=usage, allocated_bytes=allocated, reserved_bytes=reserved))
        if self._warn_once("crowded", memory_pressure_warning(usage)):
            self._on_memory_pressure()  # the OOM killer would leave no time for this

    def _warn_once(self, what: str, warning: Warned | None) -> bool:
        if warning is None or what in self._warned:
            return False
        self._warned.add(what)
        self._emit(warning)
        return True


def _memory_of_workers() -> int:
    total = 0
    for worker in multiprocessing.active_children():
        with suppress(psutil.Error):  # it has just exited
            total += own_memory_bytes(worker.pid)
    return total


def serve_metrics(stream: Stream, gpu_monitor: GpuMonitor, run: Path, address: str, port: int) -> None:
    from kiln.observe.prometheus import Prometheus

    try:
        stream.add(Prometheus(gpu_monitor, run=str(run).encode(errors="replace").decode(), address=address, port=port))
    except (OSError, UnicodeError) as error:
        cause = f"no metrics are served: cannot listen on {address}:{port}: {getattr(error, 'strerror', error)}."
        stream.emit(Warned(cause=cause, fix="training continues; use another --metrics-port or --metrics-address."))
