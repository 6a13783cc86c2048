"""Whether a command is running in a folder. A lock is released with its process, so a dead one never looks alive."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from kiln.run_files import EVENTS, JOB, LOCK, STUDY, SUMMARY
from kiln.rundir.folder import unwritable
from kiln.utils.locks import lock_file

_SECONDS_OF_SILENCE = 300
_TRIES = 20


@contextmanager
def marked_alive(folder: Path) -> Iterator[None]:
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / JOB).open("a+")
    except OSError as error:
        raise unwritable(error) from None
    with lock:
        os.register_at_fork(after_in_child=lock.close)
        is_mine = _took(lock)
        try:
            yield
        finally:
            with suppress(OSError):
                if is_mine:
                    (folder / JOB).unlink()
                if is_new:
                    folder.rmdir()  # if the command was refused


def _took(lock: TextIO) -> bool:
    for _ in range(_TRIES):  # `is_alive` in another process holds it for an instant
        with suppress(OSError):
            if lock_file(lock):
                return True
        time.sleep(0.01)
    return False


def is_alive(folder: Path) -> bool:
    try:
        return _is_held(folder / LOCK) or _is_held(folder / JOB)
    except OSError:  # this file system has no locks
        written = [path.stat().st_mtime for path in (folder / EVENTS, folder / STUDY) if path.exists()]
        return not (folder / SUMMARY).exists() and time.time() - max(written, default=0) < _SECONDS_OF_SILENCE


def _is_held(path: Path) -> bool:
    try:
        with path.open("rb") as lock:
            return not lock_file(lock, shared=True)
    except FileNotFoundError:
        return False
