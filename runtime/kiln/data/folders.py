"""Lists a folder that has one folder of pictures for each class. Imports no torch."""

import os
from collections.abc import Iterator
from pathlib import Path

from kiln.errors import InputError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_LITTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
_HELD_OUT_NAMES = {"val", "valid", "validation", "test"}
_LAYOUT = "lay the pictures out as FOLDER/CLASS/PICTURE"


def require_folder(folder: Path, flag: str) -> None:
    try:
        os.scandir(folder).close()
    except FileNotFoundError:
        fix = "check the path; in a container, mount the folder (docker run -v /host/pictures:/data …)."
        raise InputError(f"{flag} {folder} does not exist.", fix) from None
    except NotADirectoryError:
        raise InputError(f"{flag} {folder} is not a folder.", f"{_LAYOUT}, and give the folder.") from None
    except OSError as error:
        raise _unlistable(error) from None


def list_classes(folder: Path, flag: str) -> dict[str, list[str]]:
    """Each class that has pictures, and their paths; both sorted, so that every machine numbers them alike."""
    require_folder(folder, flag)
    try:
        found = {entry.name: list(pictures_in(entry.path)) for entry in _entries(folder) if entry.is_dir()}
    except OSError as error:
        raise _unlistable(error) from None
    classes = {name: paths for name, paths in found.items() if paths}
    if not classes:
        raise InputError(f"{flag} {folder} has no class folders with pictures.", f"{_LAYOUT} ({' '.join(SUFFIXES)}).")
    _refuse_splits(folder, flag, list(classes))
    return classes


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        wanted = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _LITTER]
    return sorted(wanted, key=lambda entry: entry.name)


def pictures_in(folder: str, parents: frozenset[str] = frozenset()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # a link back up the tree
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from pictures_in(entry.path, parents | {real})
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def _refuse_splits(folder: Path, flag: str, names: list[str]) -> None:
    """Otherwise the model would learn to tell `train` from `val`. A lone `train` among other classes is a vehicle."""
    train = [name for name in names if name.lower() == "train"]
    held_out = [name for name in names if name.lower() in _HELD_OUT_NAMES]
    if train and held_out:
        fix = f"use --data {folder / train[0]} --val {folder / held_out[-1]}"
        raise InputError(f"{flag} {folder} holds splits, not classes.", fix)


def _unlistable(error: OSError) -> InputError:
    return InputError(f"cannot list {error.filename}: {error.strerror}.", f"let user {os.getuid()} read it.")
