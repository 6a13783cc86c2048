"""The events that a run emits, and the stream that hands them to its sinks. Steps and epochs count from 1."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from time import time as now
from typing import Any, ClassVar, Protocol

from kiln.plan import Plan
from kiln.system.usage import Usage


def to_json_text(document: Any, *, indent: int | None = None, encoding: str = "utf-8") -> str:
    """NaN and infinity, which JSON lacks, become null; paths become strings. `encoding` is that of its destination."""
    text = json.dumps(
        _finite(document), indent=indent, ensure_ascii=not encoding.lower().startswith("utf"), default=str
    )
    return text.encode(errors="backslashreplace").decode()  # file names need not be UTF-8


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, kw_only=True)
class Event:
    name: ClassVar[str]
    time: float = field(default_factory=now)

    def to_json(self) -> dict[str, Any]:
        return {"event": self.name, **asdict(self)}


@dataclass(frozen=True, kw_only=True)
class Started(Event):
    """Training starts. Each resume and each restart has one too. For your own command, the sizes and `lr` are 0."""

    name = "start"
    model: str
    """Name of the model, of the task's class, or of your own command."""
    parameters: int
    """Number of parameters, including frozen ones."""
    train_samples: int
    """Size of the training dataset."""
    val_samples: int
    """Size of the validation dataset."""
    epochs: int
    """Number of epochs in the whole run."""
    steps: int
    """Number of optimizer steps in the whole run."""
    batch_size: int
    """Global batch size."""
    lr: float
    """Peak learning rate."""
    torch: str
    """PyTorch version."""
    ranks: int = 1
    """World size: the number of training processes."""
    card: str | None = None
    """Name of the GPU, if one is used. Each rank has one."""
    began: float | None = None
    """Unix time at which the command started. It is null for a restart after a rank failed."""


@dataclass(frozen=True, kw_only=True)
class TrainingBegan(Event):
    """From a callback in your own command: its training loop begins. A size that is not known is 0."""

    name = "training"
    step: int
    """The step that it resumes from, or 0."""
    model: str
    """Name of the model."""
    parameters: int
    """Number of parameters, including frozen ones."""
    train_samples: int
    """Size of the training dataset."""
    steps: int
    """Number of optimizer steps in the whole run."""
    batch_size: int
    """Global batch size."""


@dataclass(frozen=True, kw_only=True)
class DataDescribed(Event):
    """The description of the data that is printed before the plan."""

    name = "data"
    rows: dict[str, str]
    """The text of each row, by its label."""


@dataclass(frozen=True, kw_only=True)
class Planned(Event):
    """The plan has been made."""

    name = "plan"
    plan: Plan
    """Each choice by name, with its `value`, its `reason`, and the `flag` that overrides it."""

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"plan": self.plan.to_json()}


@dataclass(frozen=True, kw_only=True)
class Stepped(Event):
    """An optimizer step has finished. A callback reports only the logged steps, with the samples since the last."""

    name = "step"
    step: int
    """Number of the step."""
    epoch: int
    """Number of its epoch."""
    loss: float
    """Training loss of the batch."""
    lr: float
    """Learning rate of the step."""
    samples: int
    """Number of samples in the batch, over all ranks."""
    data_wait_seconds: float
    """Time that the step waited for the data loader."""
    tokens: int = 0
    """For a language model, the number of tokens in the batch, without padding."""


@dataclass(frozen=True, kw_only=True)
class Logged(Event):
    """From a callback in your own command: the other metrics of a logged step."""

    name = "metrics"
    step: int
    """Number of the step."""
    metrics: dict[str, float]
    """By name, such as `grad_norm`."""


@dataclass(frozen=True, kw_only=True)
class Validated(Event):
    """A validation has finished."""

    name = "validation"
    step: int
    """The step that it follows."""
    epoch: int
    """The epoch of that step."""
    samples: int
    """Number of samples evaluated."""
    metrics: dict[str, float]
    """The validation loss and the task's metrics, by name."""
    goal: tuple[str, str] | None = None
    """`max` or `min`, and the metric that selects the best weights."""
    is_best: bool = False
    """Whether this is the best validation so far."""
    confusion: dict[str, Any] | None = field(default=None, metadata={"stored": False})
    """The confusion matrix, which is too large for the event file."""

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in Event.to_json(replace(self, confusion=None)).items() if key != "confusion"}


@dataclass(frozen=True, kw_only=True)
class Measured(Event):
    """A periodic reading of resource use."""

    name = "resources"
    step: int
    """The latest step."""
    usage: Usage
    """Its fields are stored in the event itself."""
    allocated_bytes: int | None = None
    """Peak GPU memory allocated to tensors, on rank 0."""
    reserved_bytes: int | None = None
    """GPU memory reserved by PyTorch's caching allocator, on rank 0."""

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_json().items() if key != "usage"} | asdict(self.usage)


@dataclass(frozen=True, kw_only=True)
class Checkpointed(Event):
    """A checkpoint has been written."""

    name = "checkpoint"
    step: int
    """The last step that it includes."""
    folder: str
    """Name of its folder in `checkpoints/`; from a callback, its name if that is known."""
    seconds: float
    """Time taken to write it."""


@dataclass(frozen=True, kw_only=True)
class Resumed(Event):
    """The run resumes from a checkpoint."""

    name = "resume"
    step: int
    """The checkpoint's step."""
    lost_steps: int
    """Number of steps that had finished after the checkpoint, and are repeated."""


@dataclass(frozen=True, kw_only=True)
class Signalled(Event):
    """The run stops on a signal, or at its time limit."""

    name = "signal"
    cause: str
    """The signal's name, or `time limit`."""
    step: int
    """The last step that finished."""
    lost_steps: int
    """Number of steps since the last checkpoint."""


@dataclass(frozen=True, kw_only=True)
class Faulted(Event):
    """The run has failed. If it was killed, the next start writes this event."""

    name = "fault"
    cause: str
    """The error message."""
    step: int
    """The last step that finished."""
    lost_steps: int
    """Number of steps since the last checkpoint."""


@dataclass(frozen=True, kw_only=True)
class Skipped(Event):
    """An unreadable sample has been skipped."""

    name = "skipped"
    sample: str
    """Name of the sample."""
    cause: str
    """Why it cannot be read."""


@dataclass(frozen=True, kw_only=True)
class Noted(Event):
    """An informational message."""

    name = "note"
    message: str
    """The text that is printed."""


@dataclass(frozen=True, kw_only=True)
class Warned(Event):
    """A warning. Training continues."""

    name = "warning"
    cause: str
    """What is wrong."""
    fix: str
    """What to do about it."""


@dataclass(frozen=True, kw_only=True)
class Ended(Event):
    """The run has finished, stopped or failed."""

    name = "end"
    summary: dict[str, Any]
    """The contents of `summary.json`."""


class Sink(Protocol):
    def handle(self, event: Event) -> None: ...

    def close(self) -> None: ...


class Stream:
    """A sink that fails is dropped, and the other sinks get a warning. It never stops the run."""

    def __init__(self, sinks: Iterable[Sink]) -> None:
        self._sinks = list(sinks)

    def add(self, sink: Sink) -> None:
        self._sinks.append(sink)

    def emit(self, event: Event) -> None:
        failures = []
        for sink in list(self._sinks):
            try:
                sink.handle(event)
            except Exception as error:
                self._drop(sink)
                failures.append(f"{type(sink).__name__} failed, and is off for the rest of the run: {error}.")
        for cause in failures:
            self.emit(Warned(cause=cause, fix="training continues; if the disk is full, free some space soon."))

    def close(self) -> None:
        for sink in self._sinks[::-1]:  # a later one may have a last warning for the earlier ones
            self._drop(sink)

    def _drop(self, sink: Sink) -> None:
        self._sinks.remove(sink)
        with suppress(Exception):
            sink.close()
