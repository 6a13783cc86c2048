"""Counts what a run has done, and emits it as events."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from kiln.checkpoints.train_state import TrainState
from kiln.data.loading.batch import Batch
from kiln.observe.events import Skipped, Stepped, Validated
from kiln.observe.stream import Stream
from kiln.trainer.device import AsyncScalar, Device
from kiln.trainer.early_stopping import record_score
from kiln.trainer.evaluation.loop import Evaluation

_MAX_STEPS_AHEAD = 8
"""Graphs are queued far faster than they run, and a stop has to wait for all that is queued."""


class MetricsLogger:
    def __init__(self, stream: Stream, state: TrainState | None = None) -> None:
        self.stream = stream
        self.state = state or TrainState()
        self.diverged_at = 0
        """The first step whose loss was not finite."""
        self.step_seconds: deque[float] = deque(maxlen=64)
        self.wait_seconds: deque[float] = deque(maxlen=64)
        """How long each of those steps waited for data."""
        self.validation_seconds = 0.0
        self._pending: deque[tuple[Stepped, AsyncScalar]] = deque()
        self._last_wait = 0.0
        self._since = time.perf_counter()

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Starts the clock, and notes how long each batch keeps the loop waiting."""
        asked = self._since = time.perf_counter()
        for batch in batches:
            self._last_wait = time.perf_counter() - asked
            self.state.data_wait_seconds += self._last_wait
            yield batch
            asked = time.perf_counter()

    def log_step(self, batch: Batch, loss: Tensor, device: Device, *, epoch: int, lr: float) -> None:
        """The event follows when its loss has arrived, so the device is never left idle for it."""
        self.state.steps += 1
        self.state.samples += batch.samples
        self.state.tokens += batch.tokens
        step, wait = self.state.steps, round(self._last_wait, 6)
        event = Stepped(
            step=step, epoch=epoch, loss=0, lr=lr, samples=batch.samples, tokens=batch.tokens, data_wait_seconds=wait
        )
        if batch.total_weight:
            self._pending.append((event, device.download(loss)))
        while self._pending and (len(self._pending) > _MAX_STEPS_AHEAD or self._pending[0][1].is_ready()):
            self._emit_oldest()
        self.step_seconds.append(self._count_time())
        self.wait_seconds.append(wait)

    def catch_up(self) -> None:
        """Waits for the steps that the device has not finished."""
        if self._pending:
            while self._pending:
                self._emit_oldest()
            seconds = self._count_time()
            self.step_seconds[-1] += seconds

    def log_validation(self, found: Evaluation, score: list[float], *, epoch: int, goal: tuple[str, str]) -> None:
        state = self.state
        state.validated_step, state.metrics, state.metric = state.steps, found.results, goal[1]
        record_score(state, score)
        event = Validated(step=state.steps, epoch=epoch, samples=found.samples, metrics=found.metrics, goal=goal)
        self.stream.emit(replace(event, is_best=not state.validations_since_best, confusion=found.confusion))
        now = time.perf_counter()
        self.validation_seconds, self._since = now - self._since, now

    def note_unreadable(self, batch: Batch) -> None:
        for sample in batch.unreadable:
            if sample.name not in self.state.unreadable:
                self.state.unreadable[sample.name] = sample.cause
                self.stream.emit(Skipped(sample=sample.name, cause=sample.cause))

    def _emit_oldest(self) -> None:
        event, pending = self._pending.popleft()
        loss = pending.wait()
        if not math.isfinite(loss) and not self.diverged_at:
            self.diverged_at = event.step
        self.stream.emit(replace(event, loss=loss, time=time.time()))

    def _count_time(self) -> float:
        now = time.perf_counter()
        seconds, self._since = now - self._since, now
        self.state.train_seconds += seconds
        return seconds
