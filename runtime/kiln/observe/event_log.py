"""A run's event file: written, read back, and rewound to a checkpoint."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from kiln.observe.events import Ended, Event, Logged, Skipped, Started, Stepped, Validated, to_json_text
from kiln.run_files import is_command_run

Record = dict[str, Any]
"""An event as it is stored."""

STEP_LINE = b'{"event": "step"'
_KEYS = {
    event.name: {"time", *(each.name for each in fields(event) if each.default is MISSING)} - {"usage"}
    for event in Event.__subclasses__()
}
_TAIL_BYTES = _BYTES_AT_ONCE = 2**16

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
