"""The signals that ask a run to save and stop, and the exit status of a process that one killed."""

import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means that the run continues
    STOP_SIGNALS += (signal.SIGHUP,)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Their handlers run afterwards, for code that an exception at any instant would leave with a lock taken.

    A signal mask would not do: another thread can receive the signal, and its handler still runs in the main one.
    """
    is_main, received = threading.current_thread() is threading.main_thread(), []
    handlers = {each: handler for each in STOP_SIGNALS if is_main and callable(handler := signal.getsignal(each))}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: received.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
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
