"""Samples a command's resource usage from outside, and warns once about each problem that it diagnoses."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import psutil

from kiln.observe.diagnosis.idle_gpu import GpuWindow, unused_gpu_warning
from kiln.observe.diagnosis.memory_leak import COMMAND, GPU, Trend, growth_warning
from kiln.observe.diagnosis.memory_pressure import memory_pressure_warning
from kiln.observe.events import Event, Measured, Warned
from kiln.system.machine import cgroup
from kiln.system.machine.usage import GpuUsage, Usage, own_memory_bytes, read_usage

_SECONDS_BETWEEN_READINGS = 3
_MOST_SECONDS_BETWEEN_RECORDS = 9
_LESS_MEMORY = "use fewer data loader workers or a smaller batch size, or give the container more memory."


class ResourceMonitor:
    def __init__(
        self,
        emit: Callable[[Event], None],
        gpus: Callable[[], tuple[GpuUsage, ...]],
        processes: Callable[[], list[psutil.Process]],
    ) -> None:
        self._emit, self._gpus, self._processes = emit, gpus, processes
        self._warned: set[str] = set()
        self.peak_bytes = 0
        """On the fullest GPU, or without one, of the command's processes."""
        self.reset(0)

    def reset(self, now: float) -> None:
        self._trends: dict[tuple[str, str], Trend] = defaultdict(Trend)
        self._began, self._window = now, GpuWindow(now)
        self._next_reading = self._next_record = now + 1

    def training_began(self, now: float) -> None:
        """What came before was loading, so a warning about it may be given again."""
        self._warned -= {"idle", COMMAND, GPU}
        self._trends.clear()
        self._window = GpuWindow(now)

    def poll(self, now: float, step: int) -> None:
        if now < self._next_reading:
            return
        # Often at first, so that a short run has a curve too.
        self._next_reading = now + min(now - self._began, _SECONDS_BETWEEN_READINGS)
        gpus, memory, cpu_seconds = self._gpus(), 0, 0.0
        for process in self._processes():
            with suppress(psutil.Error):  # it has just exited
                memory += own_memory_bytes(process.pid)
                cpu_seconds += sum(process.cpu_times()[:4])  # with its children that have exited
        usage = read_usage(gpus)
        if cgroup.memory_used() is None:
            usage = replace(usage, memory_bytes=memory, cpu_seconds=round(cpu_seconds, 3))
        self.peak_bytes = max([self.peak_bytes, *(gpu.used_bytes or 0 for gpu in gpus)] + [memory] * (not gpus))
        if now >= self._next_record:
            self._next_record = now + min(now - self._began, _MOST_SECONDS_BETWEEN_RECORDS) - 0.5
            self._emit(Measured(step=step, usage=usage))
        self._diagnose(now, usage, memory)

    def _diagnose(self, now: float, usage: Usage, memory: int) -> None:
        self._warn_once("crowded", memory_pressure_warning(usage, _LESS_MEMORY))
        self._follow(now, (COMMAND, ""), memory, usage.memory_limit_bytes - usage.memory_bytes)
        for gpu in usage.cards:
            if gpu.used_bytes and gpu.total_bytes:
                self._follow(now, (GPU, gpu.uuid), gpu.used_bytes, gpu.total_bytes - gpu.used_bytes)
        self._window.add(now, usage.cards)
        if self._window.is_long_enough:
            self._warn_once("idle", unused_gpu_warning(self._window))
            self._window = GpuWindow(now)

    def _follow(self, now: float, place: tuple[str, str], used_bytes: int, free_bytes: int) -> None:
        if growth := self._trends[place].add(round(now), used_bytes):
            self._warn_once(place[0], growth_warning(place[0], growth, free_bytes=free_bytes))

    def _warn_once(self, what: str, warning: Warned | None) -> None:
        if warning and what not in self._warned:
            self._warned.add(what)
            self._emit(warning)
