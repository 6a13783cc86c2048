"""A run's events, the stream that hands them to its sinks, and their file. Steps and epochs count from 1."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from time import time as now
from typing import Any, BinaryIO, ClassVar, Protocol, TextIO

from kiln.plan import Plan
from kiln.run_files import is_command_run
from kiln.system.usage import Usage

REPORT_TO = "KILN_CALLBACK_FILE"
"""The variable that names the file to which a callback, or the watcher in a script, appends its events."""
PROGRESS, FINISHED = "progress", "finished"
"""Reports that are not stored: a step whose loss is not logged, and the end of a training loop."""
Record = dict[str, Any]
"""An event as it is stored."""

STEP_LINE = b'{"event": "step"'
_TAIL_BYTES = _BYTES_AT_ONCE = 2**16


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
    environment: dict[str, Any] | None = None
    """What made the run: `image` (`tag`, `reference`, `id`, `cell`, `flavor`, `lock_digest`), `git` (`commit`, `diff`,
    `diff_is_whole`), `python`, `packages` (those that differ from the image's), `gpus` and `driver`."""


@dataclass(frozen=True, kw_only=True)
class TrainingBegan(Event):
    """Your own command's training loop begins. A size that is not known is 0."""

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
    is_watched: bool = False
    """The script has no callback of ours, so its checkpoints are not known."""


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
    """An optimizer step has finished. Your own command reports only some, with the samples and wait since the last."""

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
    """From your own command: the other metrics of a logged step."""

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


_KEYS = {
    event.name: {"time", *(each.name for each in fields(event) if each.default is MISSING)} - {"usage"}
    for event in Event.__subclasses__()
}
_DONE_AGAIN = {Stepped.name, Validated.name, Skipped.name, Logged.name}


class EventFile:
    """Writes one event per line, flushed at once, so that a killed run keeps its history."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def handle(self, event: Event) -> None:
        self._file.write(to_json_text(event.to_json()) + "\n")

    def close(self) -> None:
        self._file.close()


class SummaryPrinter:
    def __init__(self, output: TextIO) -> None:
        self._output = output

    def handle(self, event: Event) -> None:
        if isinstance(event, Ended):
            print(to_json_text(event.summary, indent=2), file=self._output)

    def close(self) -> None:
        self._output.flush()


def parsed(lines: Iterable[bytes]) -> Iterator[Record]:
    """Skips invalid lines: a kill or a power cut may have truncated one."""
    for line in lines:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and "event" in record:
            yield record


def read_records(path: Path, *, every_step: bool = True) -> Iterator[Record]:
    """Without `every_step`, only the last of consecutive steps is parsed, which is much faster."""
    if path.is_file():
        is_shared = is_command_run(path.parent)
        with path.open("rb") as file:
            while lines := file.readlines(_BYTES_AT_ONCE):
                records = _parsed_together(lines) if every_step else parsed(_without_inner_steps(lines))
                yield from filter(is_own, records) if is_shared else records


def is_own(record: Record) -> bool:
    """A user's command may write lines of its own to an events.jsonl."""
    return isinstance(name := record["event"], str) and name in _KEYS and record.keys() >= _KEYS[name]


def _parsed_together(lines: list[bytes]) -> Iterable[Record]:
    """One call of the parser for many lines takes half the time."""
    try:
        return [each for each in json.loads(b"[%b]" % b",".join(lines)) if isinstance(each, dict) and "event" in each]
    except ValueError:
        return parsed(lines)


def last_records(path: Path) -> list[Record]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return list(parsed(file))


def _without_inner_steps(lines: Iterable[bytes]) -> Iterator[bytes]:
    step = b""
    for line in lines:
        if line.startswith(STEP_LINE):
            step = line
        else:
            yield from (step, line) if step else (line,)
            step = b""
    yield step


class Tail:
    """Yields the complete lines of a growing file, like `tail -f`."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.offset, self._path = offset, path

    def lines(self, end: float = float("inf")) -> Iterator[bytes]:
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            file.seek(min(self.offset, self._path.stat().st_size))  # a resume shortens it
            self.offset = file.tell()
            while self.offset < end and (line := file.readline()).endswith(b"\n"):
                self.offset += len(line)
                yield line


@dataclass
class Span:
    """One attempt of a run, from its start to its last event."""

    began: float
    ended: float
    ranks: int

    @property
    def seconds(self) -> float:
        return max(0.0, self.ended - self.began)


def spans_of(records: Iterable[Record]) -> list[Span]:
    spans: list[Span] = []
    for record in records:
        if record["event"] == "start" and "time" in record:
            spans.append(Span(record.get("began") or record["time"], record["time"], record.get("ranks", 1)))
        elif spans and record["event"] != "fault":  # a kill is recorded by the next start
            spans[-1].ended = record.get("time", spans[-1].ended)
    return spans


@dataclass(frozen=True)
class Rewound:
    last_step: int
    ended: bool
    """Whether the last start logged its end event."""


def rewind(path: Path, offset: int, step: int) -> Rewound:
    """Drops the steps that were logged after the checkpoint, so that each appears once. Other events stay."""
    kept: list[bytes] = []
    ended = False
    path.touch()
    with path.open("r+b") as file:
        # After a power cut the file may be shorter than it was, and end within a line.
        start = _start_of_line(file, min(offset, path.stat().st_size))
        for line in file:
            try:
                event = json.loads(line)
                name = event["event"]
            except (ValueError, KeyError, TypeError):
                continue
            if not is_own(event):
                kept.append(line)
                continue
            ended = name == Ended.name or (ended and name != Started.name)
            if name == Stepped.name:
                step = max(step, event["step"])
            if name not in _DONE_AGAIN:
                kept.append(line.rstrip(b"\n") + b"\n")
        file.seek(start)
        file.writelines(kept)
        file.truncate()
    return Rewound(step, ended)


def rewind_to_step(path: Path, step: int) -> int:
    """For a checkpoint that does not know its place in the file. Returns the last step that was logged."""
    offset = 0
    with path.open("rb") as file:
        for line in file:
            if any(
                is_own(each) and each["event"] in _DONE_AGAIN and each.get("step", 0) > step for each in parsed([line])
            ):
                break
            offset += len(line)
    return rewind(path, offset, step).last_step


def _start_of_line(file: BinaryIO, offset: int) -> int:
    before = file.seek(max(0, offset - 2**20))
    return file.seek(before + file.read(offset - before).rfind(b"\n") + 1)
