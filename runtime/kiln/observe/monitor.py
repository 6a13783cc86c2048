"""The sink that samples resource usage during training, and warns once about each problem that it diagnoses."""

import multiprocessing
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from statistics import median

import psutil

from kiln.observe.diagnosis import memory_leak
from kiln.observe.diagnosis.idle_gpu import StepWindow, idle_gpu_warning
from kiln.observe.diagnosis.memory_pressure import GpuMemory, fragmentation_warning, memory_pressure_warning
from kiln.observe.events import Event, Measured, Planned, Started, Stepped, Validated, Warned
from kiln.plan import Plan
from kiln.system.machine.gpu_monitor import GpuMonitor
from kiln.system.machine.usage import own_memory_bytes, read_usage

_SECONDS_BETWEEN_READINGS = 0.25
_MOST_SECONDS_BETWEEN_RECORDS = 10
_SECONDS_FOR_A_VERDICT = 5
"""The driver is polled every two seconds, and its first reading is from before the first step."""


class Monitor:
    def __init__(
        self,
        emit: Callable[[Event], None],
        gpu_monitor: GpuMonitor,
        *,
        own_card: str | None,
        gpu_memory: Callable[[], GpuMemory | None],
        more_data: Callable[[Plan], str],
        on_crowding: Callable[[], None],
        stored_images: Callable[[], int] = lambda: 0,
    ) -> None:
        """`own_card` is the UUID of this rank's GPU. `stored_images` counts the images cached on the device."""
        self._stored_images, self._stored_before = stored_images, 0
        self._emit, self._gpu_monitor, self._own_gpu, self._gpu_memory = emit, gpu_monitor, own_card, gpu_memory
        self._more_data, self._on_crowding = more_data, on_crowding
        self._steps, self._allocator, self._advice = 0, "", ""
        self._trends: dict[str, memory_leak.Trend] = defaultdict(memory_leak.Trend)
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
                self._allocator, self._advice = str(event.plan.allocator.value), self._more_data(event.plan)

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
                self._warn_once("starved", idle_gpu_warning(window, on_gpu=on_gpu, more_data=self._advice))

    def _read(self, step: Stepped) -> None:
        memory, gpus = self._gpu_memory(), self._gpu_monitor.latest()
        busy = [each.utilization for each in gpus if each.uuid == self._own_gpu and each.utilization is not None]
        self._window.utilizations += busy
        self._utilizations.update(busy)
        self._first_reading_at = self._first_reading_at or step.time
        if (
            stored := self._stored_images()
        ) != self._stored_before:  # on a CPU, a filling image cache looks like a leak
            self._stored_before, self._trends[memory_leak.PROCESS] = stored, memory_leak.Trend()
        self._follow(memory_leak.PROCESS, step.step, own_memory_bytes())
        if workers := _memory_of_workers():
            self._follow(memory_leak.WORKERS, step.step, workers)
        if memory:
            self._follow(
                memory_leak.GPU, step.step, memory.allocated_bytes, free_bytes=memory.limit_bytes - memory.peak_bytes
            )
            self._warn_once("fragmented", fragmentation_warning(memory, self._allocator))
        if step.time >= self._next_record:
            self._record(step, memory)

    def _follow(self, place: str, step: int, used_bytes: int, *, free_bytes: int | None = None) -> None:
        if place not in self._warned and (growth := self._trends[place].add(step, used_bytes)):
            if free_bytes is None:
                free_bytes = (usage := read_usage()).memory_limit_bytes - usage.memory_bytes
            self._warn_once(
                place, memory_leak.leak_warning(place, growth, step=step, steps=self._steps, free_bytes=free_bytes)
            )

    def _record(self, step: Stepped, memory: GpuMemory | None) -> None:
        # Often at first, so that a short run has a curve too.
        self._next_record = step.time + self._between_records
        self._between_records = min(2 * self._between_records, _MOST_SECONDS_BETWEEN_RECORDS)
        usage = read_usage(self._gpu_monitor.latest())
        allocated, reserved = (memory.peak_bytes, memory.reserved_bytes) if memory else (None, None)
        self._emit(Measured(step=step.step, usage=usage, allocated_bytes=allocated, reserved_bytes=reserved))
        if self._warn_once("crowded", memory_pressure_warning(usage)):
            self._on_crowding()  # the OOM killer would leave no time for this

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
