"""Finds out what a path holds: pictures or text, and whether it is split already. Imports no torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kiln.data import tables
from kiln.data.folders import SUFFIXES, UNSUPPORTED_SUFFIXES, entries_of, files_in, pictures_in
from kiln.errors import InputError

Kind = Literal["images", "text"]

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_TRAINING = "train|training"
_HELD_OUT = ("val|valid|validation", "dev|eval", "test|testing")
"""In order of preference."""


@dataclass(frozen=True)
class Found:
    kind: Kind
    train: Path
    val: Path | None


def find_data(data: Path, val: Path | None) -> Found:
    _require(data, "--data")
    train, held_out = _splits(data) if data.is_dir() else (data, None)
    kind = _kind(train, "--data")
    if val:
        _require(val, "--val")
        if (other := _kind(val, "--val")) != kind:
            raise InputError(f"--data holds {kind}, and --val {val} holds {other}.", "give both the same kind.")
    return Found(kind, train, val or held_out)


def _require(path: Path, flag: str) -> None:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if other := _in_another_case(path):
            raise InputError(f"{flag} {path} exists only in another letter case.", f"use {flag} {other}") from None
        fix = "check the path; in a container, mount the folder (docker run -v /host/data:/data …)."
        raise InputError(f"{flag} {path} does not exist.", fix) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", f"let user {os.getuid()} read it.") from None


def _in_another_case(path: Path) -> Path | None:
    if os.path.lexists(path):
        return path if path.exists() else None
    parent = _in_another_case(path.parent)
    if parent is None or not parent.is_dir() or not os.access(parent, os.R_OK):
        return None
    return next((child for child in sorted(parent.iterdir()) if child.name.casefold() == path.name.casefold()), None)


def _splits(folder: Path) -> tuple[Path, Path | None]:
    children = [Path(entry.path) for entry in entries_of(folder)]
    folders = [child for child in children if child.is_dir()]
    train = _named(_TRAINING, folders)
    held_out = next(filter(None, (_named(names, folders) for names in _HELD_OUT)), None)
    # A lone `train` among other folders is a vehicle.
    if train and (held_out or folders == [train]):
        return train, held_out
    files = [child for child in children if child.suffix.lower() in tables.SUFFIXES and not child.name.startswith("~$")]
    if not _has_pictures(folder) and (train := _named(_TRAINING, files)):
        return train, next(filter(None, (_named(names, files) for names in _HELD_OUT)), None)
    return folder, None


def _named(names: str, paths: list[Path]) -> Path | None:
    """A file's name may say more: reviews_train.csv, train-00000-of-00001.parquet."""
    pattern = re.compile(rf"({names})|(.+[-_. ])?({names})([-_. ].+)?\.\w+", re.IGNORECASE)
    found = [path for path in paths if pattern.fullmatch(path.name)]
    if len(found) > 1:
        cause = f"{found[0].parent} has both {found[0].name} and {found[1].name}."
        raise InputError(cause, "name the ones to use with --data and --val, or put shards in train/ and val/.")
    return found[0] if found else None


def _has_pictures(folder: Path) -> bool:
    return any(next(pictures_in(entry.path), None) for entry in entries_of(folder) if Path(entry.path).is_dir())


def _kind(path: Path, flag: str) -> Kind:
    if path.is_dir() and _has_pictures(path):
        return "images"
    names = [name.lower() for name in (files_in(str(path)) if path.is_dir() else [path.name])]
    if any(name.endswith(SUFFIXES + UNSUPPORTED_SUFFIXES) for name in names):
        cause = f"{flag} {path} has no class folders with pictures."
        raise InputError(cause, "lay the pictures out as FOLDER/CLASS/PICTURE, and give FOLDER.")
    if any(name.endswith(tables.SUFFIXES) for name in names):
        return "text"
    if any(name.endswith(_ARCHIVES) for name in names):
        cause = f"{flag} {path} {'holds only' if path.is_dir() else 'is'} an archive, which cannot be read in place."
        raise InputError(cause, "unpack it (unzip FILE, tar xf FILE or gunzip FILE), and give what comes out.")
    if path.is_dir():
        fix = f"give class folders of pictures, or files of these kinds: {' '.join(tables.SUFFIXES)}"
        raise InputError(f"{flag} {path} holds no pictures and no text.", fix)
    return "text"  # its reader knows best what to say of it
