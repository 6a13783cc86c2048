"""The sink that takes readings as the steps go by, and warns once of each thing that they show."""

import multiprocessing
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from statistics import median

from kiln.observe.diagnosis import memory_leak
from kiln.observe.diagnosis.idle_gpu import Stretch, idle_gpu_warning
from kiln.observe.diagnosis.memory_pressure import GpuMemory, fragmentation_warning, memory_pressure_warning
from kiln.observe.events import Event, Measured, Planned, Started, Stepped, Validated, Warned
from kiln.plan import Plan
from kiln.system.machine.gpu_monitor import GpuMonitor
from kiln.system.machine.usage import own_memory_bytes, read_usage

_SECONDS_BETWEEN_READINGS = 0.25
_MOST_SECONDS_BETWEEN_RECORDS = 10
_SECONDS_FOR_A_VERDICT = 5
"""The driver is asked every two seconds, and its first answer is from before the first step."""


class Monitor:
    def __init__(
        self,
        tell: Callable[[Event], None],
        gauges: GpuMonitor,
        *,
        own_card: str | None,
        gpu_memory: Callable[[], GpuMemory | None],
        more_data: Callable[[Plan], str],
        on_crowding: Callable[[], None],
        stored_images: Callable[[], int] = lambda: 0,
    ) -> None:
        """`own_card` is a UUID. `stored_images` counts those that the device keeps."""
        self._stored_images, self._stored_before = stored_images, 0
        self._tell, self._gauges, self._own_card, self._card_memory = tell, gauges, own_card, gpu_memory
        self._more_data, self._on_crowding = more_data, on_crowding
        self._steps, self._allocator, self._advice = 0, "", ""
        self._trends: dict[str, memory_leak.Trend] = defaultdict(memory_leak.Trend)
        self._stretch, self._last_step_at = Stretch(), 0.0
        self._next_reading = self._next_record = 0.0
        self._between_records = 1.0
        self._said: set[str] = set()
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
        """The gauges are not its own."""

    def gpu_utilization(self) -> float | None:
        """The median during the training steps. None if the driver does not say, or it is too early to tell."""
        if not self._utilizations or self._next_reading - self._first_reading_at < _SECONDS_FOR_A_VERDICT:
            return None
        return median(self._utilizations.elements())

    def _time(self, step: Stepped) -> None:
        stretch = self._stretch
        if self._last_step_at:
            stretch.steps += 1
            stretch.seconds += step.time - self._last_step_at
            stretch.waited += step.data_wait_seconds
        self._last_step_at = step.time
        if stretch.is_long_enough:
            self._stretch = Stretch()
            if self._steps - step.step > stretch.steps:  # or it is too late to do anything
                on_card = self._own_card is not None
                self._say("starved", idle_gpu_warning(stretch, on_card=on_card, more_data=self._advice))

    def _read(self, step: Stepped) -> None:
        card, cards = self._card_memory(), self._gauges.latest()
        busy = [each.utilization for each in cards if each.uuid == self._own_card and each.utilization is not None]
        self._stretch.utilizations += busy
        self._utilizations.update(busy)
        self._first_reading_at = self._first_reading_at or step.time
        if (stored := self._stored_images()) != self._stored_before:  # on a CPU, a store that fills looks like a leak
            self._stored_before, self._trends[memory_leak.PROCESS] = stored, memory_leak.Trend()
        self._follow(memory_leak.PROCESS, step.step, own_memory_bytes())
        if workers := _memory_of_workers():
            self._follow(memory_leak.WORKERS, step.step, workers)
        if card:
            self._follow(
                memory_leak.CARD, step.step, card.allocated_bytes, free_bytes=card.limit_bytes - card.peak_bytes
            )
            self._say("fragmented", fragmentation_warning(card, self._allocator))
        if step.time >= self._next_record:
            self._record(step, card)

    def _follow(self, place: str, step: int, used_bytes: int, *, free_bytes: int | None = None) -> None:
        if place not in self._said and (growth := self._trends[place].add(step, used_bytes)):
            if free_bytes is None:
                free_bytes = (usage := read_usage()).memory_limit_bytes - usage.memory_bytes
            self._say(
                place, memory_leak.leak_warning(place, growth, step=step, steps=self._steps, free_bytes=free_bytes)
            )

    def _record(self, step: Stepped, card: GpuMemory | None) -> None:
        # Often at first, so that a short run has a curve too.
        self._next_record = step.time + self._between_records
        self._between_records = min(2 * self._between_records, _MOST_SECONDS_BETWEEN_RECORDS)
        usage = read_usage(self._gauges.latest())
        allocated, reserved = (card.peak_bytes, card.reserved_bytes) if card else (None, None)
        self._tell(Measured(step=step.step, usage=usage, allocated_bytes=allocated, reserved_bytes=reserved))
        if self._say("crowded", memory_pressure_warning(usage)):
            self._on_crowding()  # the kernel's kill leaves no time for it

    def _say(self, what: str, warning: Warned | None) -> bool:
        if warning is None or what in self._said:
            return False
        self._said.add(what)
        self._tell(warning)
        return True


def _memory_of_workers() -> int:
    total = 0
    for worker in multiprocessing.active_children():
        with suppress(OSError):  # it has just ended
            total += own_memory_bytes(worker.pid)
    return total
