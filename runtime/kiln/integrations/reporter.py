"""The callback's side of a run: reports to `train --out`."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kiln.jobs.command.progress import FINISHED, PROGRESS, REPORT_TO
from kiln.observe.events import Checkpointed, Event, Logged, Stepped, TrainingBegan, Validated
from kiln.observe.json_text import to_json_text

_SECONDS_BETWEEN_REPORTS = 1


class Reporter:
    """Does nothing on other ranks than 0, or without `train --out`."""

    def __init__(self, began: TrainingBegan, *, is_global_zero: bool) -> None:
        self._path = os.environ.get(REPORT_TO) if is_global_zero else None
        self._batch_size, self._logged_step = began.batch_size, began.step
        self._stepped_at, self._reported_at = time.monotonic(), -math.inf
        self._emit(began)

    def stepped(self, step: int) -> None:
        now = time.monotonic()
        if now - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._reported_at = now
            self._write({"event": PROGRESS, "step": step, "seconds": now - self._stepped_at})
        self._stepped_at = now

    def logged(self, step: int, epoch: int, loss: float, lr: float, others: Mapping[str, Any]) -> None:
        samples, self._logged_step = (step - self._logged_step) * self._batch_size, step
        self._emit(Stepped(step=step, epoch=epoch, loss=loss, lr=lr, samples=samples, data_wait_seconds=0))
        if metrics := _numbers(others):
            self._emit(Logged(step=step, metrics=metrics))

    def validated(self, step: int, epoch: int, metrics: Mapping[str, Any], samples: int = 0) -> None:
        self._emit(Validated(step=step, epoch=epoch, samples=samples, metrics=_numbers(metrics)))
        self._stepped_at = time.monotonic()

    def saved(self, step: int, name: str) -> None:
        self._emit(Checkpointed(step=step, folder=name, seconds=round(time.monotonic() - self._stepped_at, 3)))
        self._stepped_at = time.monotonic()

    def finished(self, step: int) -> None:
        self._write({"event": FINISHED, "step": step})

    def _emit(self, event: Event) -> None:
        self._write(event.to_json())

    def _write(self, record: dict[str, Any]) -> None:
        if self._path:
            with suppress(OSError), Path(self._path).open("a", encoding="utf-8") as file:
                file.write(to_json_text(record) + "\n")


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        with suppress(TypeError, ValueError, RuntimeError):  # text, or a tensor of several values
            numbers[name] = float(value)
    return numbers
