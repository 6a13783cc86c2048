"""Atomic writes: a reader, a kill or a power cut finds the whole file or folder, or none of it."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
