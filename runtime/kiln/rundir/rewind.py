"""Rewinds the event file to a checkpoint. Imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from kiln.observe.events import Ended, Skipped, Started, Stepped, Validated

_DONE_AGAIN = {Stepped.name, Validated.name, Skipped.name}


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
            ended = name == Ended.name or (ended and name != Started.name)
            if name == Stepped.name:
                step = max(step, event["step"])
            if name not in _DONE_AGAIN:
                kept.append(line.rstrip(b"\n") + b"\n")
        file.seek(start)
        file.writelines(kept)
        file.truncate()
    return Tail(step, ended)


def _start_of_line(file: BinaryIO, offset: int) -> int:
    before = file.seek(max(0, offset - 2**20))
    return file.seek(before + file.read(offset - before).rfind(b"\n") + 1)
