"""File locks. The kernel releases them when their process dies, so a killed run blocks nobody."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any


def lock_file(file: IO[Any] | int, *, shared: bool = False, wait: bool = False) -> bool:
    """False if another process holds it. Closing the file releases it. OSError if the file system has no locks."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def unlock_file(file: IO[Any] | int) -> None:
    fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def locked_across_forks(descriptor: int) -> Iterator[None]:
    """Also excludes forked data loader workers, which would share a `lock_file` lock with their parent."""
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN)
