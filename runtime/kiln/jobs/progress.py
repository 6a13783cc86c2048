"""Turns what a `kiln.integrations` callback reports into the run's events."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kiln.observe.event_log import Record, Tail, parsed, rewind_to_step
from kiln.observe.events import Checkpointed, Event, Logged, Resumed, Stepped, TrainingBegan, Validated
from kiln.run_files import EVENTS, REPORTED

REPORT_TO = "KILN_CALLBACK_FILE"
"""The variable that names the file to which the callback appends its events."""
PROGRESS, FINISHED = "progress", "finished"
"""Reports that are not stored: a step whose loss is not logged, and the end of a training loop."""
_EVENTS: dict[str, type[Event]] = {
    each.name: each for each in (TrainingBegan, Stepped, Logged, Validated, Checkpointed)
}


class Progress:
    def __init__(self, folder: Path, emit: Callable[[Event], None]) -> None:
        self.path, self._events, self._emit = folder.absolute() / REPORTED, folder / EVENTS, emit
        self._tail = Tail(self.path)
        self.step = self.saved_step = 0
        self.is_training = self._has_begun = False
        self.has_resumed = False
        self.step_seconds = self.save_seconds = 0.0
        """The longest so far."""

    def reset(self) -> None:
        self.path.unlink(missing_ok=True)
        self._tail, self.is_training, self._has_begun, self.has_resumed = Tail(self.path), False, False, False

    def read(self) -> None:
        for record in parsed(self._tail.lines()):
            with suppress(TypeError, KeyError):  # from another version of the callback
                self._handle(record.pop("event"), record)

    def _handle(self, name: str, record: Record) -> None:
        if name == TrainingBegan.name:
            self._begin(record["step"], record["time"])
        elif name == PROGRESS:
            self.step_seconds = max(self.step_seconds, record["seconds"])
        elif name == Checkpointed.name:
            self.saved_step, self.save_seconds = record["step"], max(self.save_seconds, record["seconds"])
        self.step, self.is_training = (
            record["step"],
            name == TrainingBegan.name or (self.is_training and name != FINISHED),
        )
        if name in _EVENTS:
            self._emit(_EVENTS[name](**record))

    def _begin(self, step: int, time: float) -> None:
        if not self._has_begun:  # a script may run several training loops
            last = max(self.step, rewind_to_step(self._events, step))
            if step:
                self.has_resumed = True
                self._emit(Resumed(time=time, step=step, lost_steps=max(0, last - step)))
        self._has_begun, self.saved_step = True, step
