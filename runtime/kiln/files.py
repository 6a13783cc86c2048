"""Atomic writes, file locks and byte-order marks."""

import codecs
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

UNICODE = ("utf_8", "utf_16", "utf_32")
_MARKS = {
    "utf_32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf_16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf_8": (codecs.BOM_UTF8,),
}


@contextmanager
def atomic_write(path: Path, *, partial: str | None = None) -> Iterator[Path]:
    """Yields a path beside `path`, at which to make the file or folder. `partial` is its name, if not the usual."""
    temporary = path.with_name(partial or f".{path.name}.partial")
    _remove(temporary)
    try:
        yield temporary
        for written in (*(temporary.iterdir() if temporary.is_dir() else ()), temporary):
            fsync(written)
        temporary.replace(path)
        fsync(path.parent)
    finally:
        _remove(temporary)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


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


def marked_encoding(content: bytes) -> str | None:
    return next((name for name, marks in _MARKS.items() if content.startswith(marks)), None)
