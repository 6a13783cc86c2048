"""The signals that ask a run to save and stop, and how each process answers them. Imports no torch."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from kiln.errors import KilnError

STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means that the run continues
    STOP_SIGNALS += (signal.SIGHUP,)
IGNORED_AT_START = {each for each in (*STOP_SIGNALS, signal.SIGQUIT) if signal.getsignal(each) == signal.SIG_IGN}
"""As by a shell's background job. A user's command inherits that."""
PAUSED = 75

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
        self.exit_status = PAUSED


class StopSignal:
    """Turns a stop signal or the time limit into a clean exit."""

    def __init__(self, deadline: float | None = None) -> None:
        """`deadline` is in seconds since the epoch."""
        self.deadline = deadline
        self.signal_number = 0
        self._signalled_at = 0.0
        self._deferred = False
        self._is_saved: Callable[[], bool] | None = None

    @contextmanager
    def listening(self) -> Iterator["StopSignal"]:
        try:
            with handling(STOP_SIGNALS, self._on_signal):
                yield self
        except Exception as error:
            if not isinstance(error, KilnError):
                self.check()  # an interrupted import or compilation may come out as another error
            raise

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

    def cancel_reminders(self) -> None:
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
            self.cancel_reminders()
            self.check()


@contextmanager
def handling(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    """Does nothing outside the main thread, which alone can set a handler."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def ignore_stop_signals() -> None:
    """For a helper process. A scheduler signals every process, and the helper's last work is yet to come."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Their handlers run afterwards, for code that an exception at any instant would leave with a lock taken.

    A signal mask would not do: another thread can receive the signal, and its handler still runs in the main one.
    """
    received: list[int] = []
    handled = [number for number in STOP_SIGNALS if callable(signal.getsignal(number))]
    try:
        with handling(handled, lambda number, frame: received.append(number)):
            yield
    finally:
        for number in dict.fromkeys(received):
            signal.raise_signal(number)


def drop_lost_output() -> None:
    """A terminal that has hung up fails every write, and so does a pipe whose reader went with it."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, 0)
    with suppress(OSError):
        for descriptor, _ in poll.poll(0):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def is_ignored(number: int, pid: int) -> bool:
    with suppress(OSError, IndexError):
        mask = Path(f"/proc/{pid}/status").read_bytes().partition(b"SigIgn:")[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return False


def shell_status(returncode: int) -> int:
    """Python gives -n for a death by signal n, and a shell 128 + n."""
    return 128 - returncode if returncode < 0 else returncode
