"""Turns SIGINT and SIGTERM into a clean end. Imports no torch."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(BaseException):
    """Not an Exception, so that no fallback on the way out swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


class Stop:
    def __init__(self) -> None:
        self._signal_number: int | None = None
        self._deferred = False

    @contextmanager
    def listening(self) -> Iterator["Stop"]:
        before = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        try:
            yield self
        except Exception:
            self.check()  # an interrupted import or compilation may come out as another error
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """In here a first signal waits for `check`. A second one does not."""
        before, self._deferred = self._deferred, True
        try:
            yield
        finally:
            self._deferred = before

    def check(self) -> None:
        if self._signal_number is not None:
            raise Stopped(self._signal_number)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        repeated = self._signal_number is not None
        self._signal_number = self._signal_number or number
        if repeated or not self._deferred:
            self.check()
