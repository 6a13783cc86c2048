"""Copies a model's files into a folder, without overwriting other files."""

import errno
import filecmp
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kiln.errors import InputError, KilnError
from kiln.utils.atomic import atomic_write


def require_fillable(folder: Path) -> None:
    """Fails early, before a long download."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"{nearest} is not a folder.", "set --to to a new or existing folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {nearest}.", f"set --to to a folder that user {os.getuid()} can write to.")


def fill(folder: Path, files: Mapping[str, Path | bytes]) -> None:
    """Files are written atomically, so an existing file that differs is not ours, and is kept."""
    with _explained(folder):
        for name, content in files.items():
            if os.path.lexists(folder / name) and not _holds(folder / name, content):
                fix = "set --to to another folder, or remove that file if you do not need it."
                raise InputError(f"{folder / name} exists, and does not belong to this model.", fix)
        for name, content in files.items():
            if (folder / name).is_symlink() or not (folder / name).exists():
                _write(folder / name, content)


def _holds(path: Path, content: Path | bytes) -> bool:
    if not path.is_file():
        return False
    return path.read_bytes() == content if isinstance(content, bytes) else filecmp.cmp(path, content, shallow=False)


def _write(path: Path, content: Path | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, partial=f".{path.name}.{os.getpid()}.partial") as partial:
        if isinstance(content, bytes):
            partial.write_bytes(content)
        else:
            shutil.copyfile(content, partial)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = KilnError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise kind(
            f"cannot write {folder}: {error.strerror}.", "set --to to a writable folder with free space."
        ) from None
