"""Rewinds the event file to a checkpoint. Imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from kiln.observe.event_log import is_own, parsed
from kiln.observe.events import Ended, Logged, Skipped, Started, Stepped, Validated

_DONE_AGAIN = {Stepped.name, Validated.name, Skipped.name, Logged.name}


@dataclass(frozen=True)
class Tail:
    last_step: int
    ended: bool
    """Whether the last start logged its end event."""


def rewind(path: Path, offset: int, step: int) -> Tail:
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
    return Tail(step, ended)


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
