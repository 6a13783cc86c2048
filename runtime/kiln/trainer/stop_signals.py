"""Turns a stop signal or the time limit into a clean exit. Imports no torch."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from kiln.errors import KilnError
from kiln.utils.signals import STOP_SIGNALS, drop_lost_output

_ECHO_SECONDS = 1.0
"""One Ctrl-C may arrive several times: from the terminal, and from each parent that passes it on."""
_GRACE_SECONDS = 2.0
"""How long a deferred signal waits for `check` where stopping at once would lose nothing."""


class Stopped(BaseException):
    """Not an Exception, so that no fallback on the way out swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


class Paused(Stopped):
    def __init__(self) -> None:
        BaseException.__init__(self, "paused at the time limit; run the same command again to resume")
        self.signal_number = 0
        self.exit_status = 75


class Stop:
    def __init__(self, deadline: float | None = None) -> None:
        """`deadline` is in seconds since the epoch."""
        self.deadline = deadline
        self.signal_number = 0
        self._signalled_at = 0.0
        self._deferred = False
        self._is_saved: Callable[[], bool] | None = None

    @contextmanager
    def listening(self) -> Iterator["Stop"]:
        may_listen = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS if may_listen}
        try:
            yield self
        except Exception as error:
            if not isinstance(error, KilnError):
                self.check()  # an interrupted import or compilation may come out as another error
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self, *, unless: Callable[[], bool] | None = None) -> Iterator[None]:
        """In here a signal waits for `check`. A second Ctrl-C does not, nor for long while `unless` is true."""
        before, over = (self._deferred, self._is_saved), threading.Event()
        self._deferred, self._is_saved = True, unless
        if unless:
            threading.Thread(target=self._remind, args=(over,), name="kiln-stop", daemon=True).start()
        try:
            yield
        finally:
            over.set()
            self._deferred, self._is_saved = before

    def request(self) -> bool:
        """From any thread: as if SIGTERM had come."""
        if signal.getsignal(signal.SIGTERM) == self._on_signal:
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            self.signal_number = self.signal_number or signal.SIGTERM
        return True

    def heed(self) -> None:
        """The run is on its way out, which no reminder may interrupt."""
        self._is_saved = None

    def check(self) -> None:
        if self.signal_number:
            raise Stopped(self.signal_number)

    def is_within(self, seconds: float) -> bool:
        """Whether the time limit comes within `seconds`."""
        return self.deadline is not None and time.time() + seconds > self.deadline

    def _is_overdue(self) -> bool:
        has_waited = self.signal_number and time.monotonic() - self._signalled_at > _GRACE_SECONDS
        return bool(has_waited and (is_saved := self._is_saved) and is_saved())

    def _remind(self, over: threading.Event) -> None:
        """Only a signal can interrupt the main thread."""
        while not over.wait(_GRACE_SECONDS / 4):
            if self._is_overdue() and signal.getsignal(signal.SIGTERM) == self._on_signal:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        drop_lost_output()
        if not self.signal_number:
            self.signal_number, self._signalled_at = number, time.monotonic()
        insists = number == signal.SIGINT and time.monotonic() - self._signalled_at > _ECHO_SECONDS
        if insists or not self._deferred or self._is_overdue():
            self.heed()
            self.check()
