"""Sinks for programs to read."""

from pathlib import Path
from typing import TextIO

from kiln.observe.events import Ended, Event
from kiln.observe.json_text import to_json_text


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
