"""Lists a folder that has one folder of pictures for each class. Imports no torch."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from kiln.errors import InputError

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".svg", ".dcm")
"""Listed with the rest, so that they are named and counted."""
_LITTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__pycache__"}


def list_classes(folder: Path, flag: str) -> dict[str, list[str]]:
    """Each class that has pictures, and their paths; both sorted, so that every machine numbers them alike."""
    classes: dict[str, list[str]] = {}
    for entry in entries_of(folder):
        if entry.is_dir() and (paths := list(pictures_in(entry.path))):
            # macOS stores an accented name in another form than other systems do.
            classes.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(paths)
    if not classes:
        fix = f"lay the pictures out as FOLDER/CLASS/PICTURE ({' '.join(SUFFIXES)})."
        raise InputError(f"{flag} {folder} has no class folders with pictures.", fix)
    return dict(sorted(classes.items()))


def entries_of(folder: str | Path) -> list[os.DirEntry[str]]:
    """Sorted, and without what systems and editors leave in folders."""
    try:
        with os.scandir(folder) as entries:
            wanted = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _LITTER]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}.", f"let user {os.getuid()} read it.") from None
    return sorted(wanted, key=lambda entry: entry.name)


def files_in(folder: str, parents: frozenset[str] = frozenset()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # a link back up the tree
        return
    for entry in entries_of(folder):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112  (a link may loop)
            yield from files_in(entry.path, parents | {real})
        else:
            yield entry.path


def pictures_in(folder: str) -> Iterator[str]:
    return (path for path in files_in(folder) if path.lower().endswith(SUFFIXES + UNSUPPORTED_SUFFIXES))
