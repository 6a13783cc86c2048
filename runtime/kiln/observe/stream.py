"""Hands each event to every sink."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from kiln.observe.events import Event, Warned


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
