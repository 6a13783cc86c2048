"""Finds out what a path holds: pictures or text, and whether it is split already. Imports no torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kiln.checks.finding import Finding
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
    val_is_test: bool = False
    """It was found, not named, and is a test set, which often has no labels."""
    remarks: tuple[Finding, ...] = ()


def find_data(data: Path, val: Path | None) -> Found:
    _require(data, "--data")
    train, held_out, others = _splits(data) if data.is_dir() else (data, None, [])
    kind, remarks = _kind(train, "--data"), []
    if others:
        cause = f"only the splits in {data} are read, and not {', '.join(path.name for path in others[:5])}."
        remarks.append(Finding("files", "warning", cause, "to train on those too, put them in a folder train/."))
    if val:
        _require(val, "--val")
        if (other := _kind(val, "--val")) != kind:
            raise InputError(f"--data holds {kind}, and --val {val} holds {other}.", "give both the same kind.")
        return Found(kind, train, val, remarks=tuple(remarks))
    if held_out and kind == "images" and not _has_pictures(held_out):
        return Found(kind, train, None, remarks=(*remarks, not_for_validation(held_out, "it has no class folders.")))
    return Found(kind, train, held_out, bool(held_out and _named(_HELD_OUT[-1], [held_out])), tuple(remarks))


def not_for_validation(path: Path | None, why: str) -> Finding:
    cause = f"a part of the training data is held out, and {path} is not used: {why}"
    return Finding("split", "warning", cause, "to validate on other data, give --val.")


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


def _splits(folder: Path) -> tuple[Path, Path | None, list[Path]]:
    """To train on, to validate on, and what is neither nor a test set."""
    children = [Path(entry.path) for entry in entries_of(folder)]
    folders = [child for child in children if child.is_dir()]
    files = [child for child in children if child.suffix.lower() in tables.SUFFIXES and not _is_about_data(child)]
    for paths in (folders, files if not _has_pictures(folder) else []):
        trains = _named(_TRAINING, paths)
        held_outs = [found for names in _HELD_OUT if (found := _named(names, paths))]
        # A lone `train` among other folders is a vehicle, and so is one in a longer name.
        is_plain_file = paths is files and any(re.fullmatch(_TRAINING, path.stem.lower()) for path in trains)
        if trains and (held_outs or is_plain_file or len(paths) == 1):
            splits = {*trains, *(path for found in held_outs for path in found)}
            return _only(trains), _only(held_outs[0]) if held_outs else None, [p for p in paths if p not in splits]
    return folder, None, []


def _named(names: str, paths: list[Path]) -> list[Path]:
    """A table's name may say more: reviews_train.csv, train-00000-of-00001.parquet."""
    pattern = re.compile(rf"({names})(\.md)?|(.+[-_.])?({names})([-_.].+)?\.(?!md$)\w+", re.IGNORECASE)
    return [path for path in paths if pattern.fullmatch(path.name)]


def _only(found: list[Path]) -> Path:
    if len(found) > 1:
        cause = f"{found[0].parent} has both {found[0].name} and {found[1].name}."
        raise InputError(cause, "name the ones to use with --data and --val, or put shards in train/ and val/.")
    return found[0]


def _is_about_data(file: Path) -> bool:
    return file.name.startswith("~$") or file.stem.lower() in ("readme", "license")


def _has_pictures(folder: Path) -> bool:
    return any(next(pictures_in(entry.path), None) for entry in entries_of(folder) if Path(entry.path).is_dir())


def _kind(path: Path, flag: str) -> Kind:
    if path.is_dir() and _has_pictures(path):
        return "images"
    names = [name.lower() for name in (files_in(str(path)) if path.is_dir() else [path.name])]
    if any(name.endswith(SUFFIXES + UNSUPPORTED_SUFFIXES) for name in names):
        cause = f"{flag} {path} has no class folders with pictures."
        raise InputError(
            cause, "lay pictures out as FOLDER/CLASS/PICTURE, and give FOLDER; for a table, give its file."
        )
    if any(name.endswith(tables.SUFFIXES) for name in names):
        return "text"
    if any(name.endswith(_ARCHIVES) for name in names):
        cause = f"{flag} {path} {'holds only' if path.is_dir() else 'is'} an archive, which cannot be read in place."
        raise InputError(cause, "unpack it (unzip FILE, tar xf FILE or gunzip FILE), and give what comes out.")
    if path.is_dir():
        fix = f"give class folders of pictures, or files of these kinds: {' '.join(tables.SUFFIXES)}"
        raise InputError(f"{flag} {path} holds no pictures and no text.", fix)
    return "text"  # its reader knows best what to say of it
