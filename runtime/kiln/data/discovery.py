"""Detects whether a path holds images or text, and whether it already has splits. Imports no torch."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kiln.data import tables
from kiln.data.folders import MOUNT_THE_TARGET, SUFFIXES, UNSUPPORTED_SUFFIXES, entries_of, files_in, images_in
from kiln.errors import InputError
from kiln.system.checks.finding import Finding

Kind = Literal["images", "text"]

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_TRAINING = "train|training"
_HELD_OUT = ("val|valid|validation", "dev|eval", "test|testing")
"""In order of preference."""


@dataclass(frozen=True)
class DataPaths:
    kind: Kind
    train: Path
    val: Path | None
    val_is_test: bool = False
    """Whether `val` is a test set that was detected, not given by --val. Those often have no labels."""
    findings: tuple[Finding, ...] = ()
    unused: tuple[Path, ...] = ()
    """Files and folders next to the splits that are not read."""


def find_data(data: Path, val: Path | None) -> DataPaths:
    found = _find(data, val)
    for folder in filter(None, (found.train, found.val)):
        _require_valid_links(folder)
    if data == found.train:
        siblings = data.parent.glob("*.*") if data.is_file() and _named(_TRAINING, [data]) else ()
        beside = named_as_held_out([path for path in sorted(siblings) if path.suffix.lower() in tables.SUFFIXES])
    else:
        beside = [Path(entry.path) for entry in entries_of(data)]
    used = {path.resolve() for path in (found.train, found.val) if path}
    return replace(found, unused=tuple(path for path in beside if path.resolve() not in used))


def _find(data: Path, val: Path | None) -> DataPaths:
    _require(data, "--data")
    _require_valid_links(data)
    train, held_out, others = _splits(data) if data.is_dir() else (data, None, [])
    kind, findings = _kind(train, "--data"), []
    if others:
        cause = f"only the splits in {data} are read, and not {', '.join(path.name for path in others[:5])}."
        findings.append(Finding("files", "warning", cause, "to train on those too, put them in a folder train/."))
    if val:
        _require(val, "--val")
        if (other := _kind(val, "--val")) != kind:
            raise InputError(
                f"--data holds {kind}, and --val {val} holds {other}.", "use the same kind of data for both."
            )
        return DataPaths(kind, train, val, findings=tuple(findings))
    if held_out and kind == "images" and not _has_images(held_out):
        return DataPaths(
            kind, train, None, findings=(*findings, not_for_validation(held_out, "it has no class folders."))
        )
    return DataPaths(kind, train, held_out, bool(held_out and _named(_HELD_OUT[-1], [held_out])), tuple(findings))


def named_as_held_out(paths: list[Path]) -> list[Path]:
    return _named("|".join(_HELD_OUT), paths)


def not_for_validation(path: Path | None, why: str) -> Finding:
    cause = f"{path} is not used, so part of the training data is held out for validation: {why}"
    return Finding("split", "warning", cause, "to validate on other data, pass --val.")


def _require(path: Path, flag: str) -> None:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if other := _in_another_case(path):
            raise InputError(
                f"{flag} {path} does not exist, but a path that differs only in letter case does.",
                f"use {flag} {other}",
            ) from None
        fix = "check the path; in a container, mount the folder (docker run -v /host/data:/data …)."
        raise InputError(f"{flag} {path} does not exist.", fix) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", f"let user {os.getuid()} read it.") from None


def _require_valid_links(folder: Path) -> None:
    """Rejects a broken link with no known file extension, since it may be a class or a split."""
    entries = entries_of(folder) if folder.is_dir() else []
    has_tables = any(path.suffix.lower() in tables.SUFFIXES and not _is_about_data(path) for path in map(Path, entries))
    if has_tables and not _has_images(folder):
        return  # in a folder of tables, it is listed with the unused files
    for entry in entries:
        is_broken = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110  (a link may loop)
        if is_broken and not entry.name.lower().endswith(SUFFIXES + UNSUPPORTED_SUFFIXES + tables.SUFFIXES):
            cause = f"{entry.path} is a link to {Path(entry).readlink()}, which does not exist."
            raise InputError(cause, f"fix or remove the link. {MOUNT_THE_TARGET}")


def _in_another_case(path: Path) -> Path | None:
    if os.path.lexists(path):
        return path if path.exists() else None
    parent = _in_another_case(path.parent)
    if parent is None or not parent.is_dir() or not os.access(parent, os.R_OK):
        return None
    return next((child for child in sorted(parent.iterdir()) if child.name.casefold() == path.name.casefold()), None)


def _splits(folder: Path) -> tuple[Path, Path | None, list[Path]]:
    """The training split, the validation split, and the paths that belong to no split."""
    children = [Path(entry.path) for entry in entries_of(folder)]
    folders = [child for child in children if child.is_dir()]
    files = [child for child in children if child.suffix.lower() in tables.SUFFIXES and not _is_about_data(child)]
    for paths in (folders, files if not _has_images(folder) else []):
        trains = _named(_TRAINING, paths)
        held_outs = [found for names in _HELD_OUT if (found := _named(names, paths))]
        # With no validation split beside it, `train` may be a class (the vehicle) or just a word in a file name.
        is_plain_file = paths is files and any(re.fullmatch(_TRAINING, path.stem.lower()) for path in trains)
        if trains and (held_outs or is_plain_file or len(paths) == 1):
            splits = {*trains, *(path for found in held_outs for path in found)}
            return _only(trains), _only(held_outs[0]) if held_outs else None, [p for p in paths if p not in splits]
    return folder, None, []


def _named(names: str, paths: list[Path]) -> list[Path]:
    """The paths named after a split. A table's name may be longer: reviews_train.csv, train-00000-of-00001.parquet."""
    pattern = re.compile(rf"({names})(\.md)?|(.+[-_.])?({names})([-_.].+)?\.(?!md$)\w+", re.IGNORECASE)
    return [path for path in paths if pattern.fullmatch(path.name)]


def _only(found: list[Path]) -> Path:
    if len(found) > 1:
        cause = f"{found[0].parent} has both {found[0].name} and {found[1].name}."
        raise InputError(cause, "choose the files with --data and --val, or put shards in train/ and val/.")
    return found[0]


def _is_about_data(file: Path) -> bool:
    return file.stem.lower() in ("readme", "license")


def _has_images(folder: Path) -> bool:
    return any(Path(path).parent != folder for path in images_in(str(folder)))


def _kind(path: Path, flag: str) -> Kind:
    if path.is_dir() and _has_images(path):
        return "images"
    names = [name.lower() for name in (files_in(str(path)) if path.is_dir() else [path.name])]
    if any(name.endswith(SUFFIXES + UNSUPPORTED_SUFFIXES) for name in names):
        cause = f"{flag} {path} has no class folders with images."
        raise InputError(cause, "arrange the images as FOLDER/CLASS/IMAGE and pass FOLDER; for a table, pass its file.")
    if any(name.endswith(tables.SUFFIXES) for name in names):
        return "text"
    if any(name.endswith(_ARCHIVES) for name in names):
        cause = f"{flag} {path} {'holds only' if path.is_dir() else 'is'} an archive, which cannot be read in place."
        raise InputError(
            cause, "unpack it (unzip FILE, tar xf FILE or gunzip FILE), and pass the extracted file or folder."
        )
    if path.is_dir():
        fix = f"use one folder of images per class, or files of these types: {' '.join(tables.SUFFIXES)}"
        raise InputError(f"{flag} {path} holds no images and no text.", fix)
    return "text"  # the table reader gives a more specific error
