"""Counts what a run has done, and emits it as events."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from kiln.data.batch import Batch
from kiln.engine.device import Arriving, Device
from kiln.observe.events import Skipped, Stepped, Validated
from kiln.observe.stream import Stream


class Logbook:
    def __init__(self, stream: Stream) -> None:
        self.steps = 0
        self.samples = 0
        self.train_seconds = 0.0
        self.data_wait_seconds = 0.0
        self.metrics: dict[str, float] = {}
        self.unreadable: set[str] = set()
        self._stream = stream
        self._arriving: deque[tuple[Stepped, Arriving]] = deque()
        self._last_wait = 0.0
        self._since = time.perf_counter()

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Starts the clock, and notes how long each batch keeps the loop waiting."""
        asked = self._since = time.perf_counter()
        for batch in batches:
            self._last_wait = time.perf_counter() - asked
            self.data_wait_seconds += self._last_wait
            yield batch
            asked = time.perf_counter()

    def stepped(self, batch: Batch, loss: Tensor, device: Device, *, epoch: int, lr: float) -> None:
        """The event follows when its loss has arrived, so the step never waits for it."""
        self.steps += 1
        self.samples += batch.samples
        self.note_unreadable(batch)
        wait = round(self._last_wait, 6)
        event = Stepped(step=self.steps, epoch=epoch, loss=0, lr=lr, samples=batch.samples, data_wait_seconds=wait)
        if batch.total_weight:
            self._arriving.append((event, device.download(loss)))
        while self._arriving and self._arriving[0][1].has_arrived():
            self._emit_oldest()
        self._count_time()

    def catch_up(self) -> None:
        """Waits for the steps that the device has not finished."""
        if self._arriving:
            while self._arriving:
                self._emit_oldest()
            self._count_time()

    def validated(self, metrics: dict[str, float], *, epoch: int, samples: int) -> None:
        self.metrics = metrics
        self._stream.emit(Validated(step=self.steps, epoch=epoch, samples=samples, metrics=metrics))
        self._since = time.perf_counter()

    def note_unreadable(self, batch: Batch) -> None:
        for sample in batch.unreadable:
            if sample.name not in self.unreadable:
                self.unreadable.add(sample.name)
                self._stream.emit(Skipped(sample=sample.name, cause=sample.cause))

    def _emit_oldest(self) -> None:
        event, loss = self._arriving.popleft()
        self._stream.emit(replace(event, loss=loss.wait()))

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.train_seconds += now - self._since
        self._since = now
