"""Asks a run to stop through its folder, which reaches it from any container or machine. Imports no torch."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STOP = ".stop"
_POLL_SECONDS = 0.5


def ask_to_stop(folder: Path) -> None:
    (folder / STOP).write_text(str(time.time_ns()))


def terminate_self() -> bool:
    """False while nothing would catch the signal."""
    if is_caught := callable(signal.getsignal(signal.SIGTERM)):
        os.kill(os.getpid(), signal.SIGTERM)
    return is_caught


@contextmanager
def watching_stop_requests(folder: Path, stop: Callable[[], bool] = terminate_self) -> Iterator[None]:
    """A request that is already there was meant for an earlier start."""
    stale, over = _request_in(folder), threading.Event()

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            if _request_in(folder) not in (b"", stale) and stop():
                return

    threading.Thread(target=watch, name="kiln-requests", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _request_in(folder: Path) -> bytes:
    with suppress(OSError):
        return (folder / STOP).read_bytes()
    return b""
