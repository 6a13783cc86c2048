"""Detects whether a path holds images or text, and whether it already has splits. Imports no torch."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from kiln.data import tables
from kiln.data.folders import MOUNT_THE_TARGET, SUFFIXES, UNSUPPORTED_SUFFIXES, entries_of, files_in, images_in
from kiln.data.split_names import TRAINING, FoundSplits, is_table, named, named_as_held_out, only_test, splits_in
from kiln.data.tables import names, parquet
from kiln.data.tables.listing import shards_of
from kiln.errors import InputError
from kiln.system.checks.finding import Finding

Kind = Literal["images", "image table", "text"]

IN_SUBFOLDER = "splits in a subfolder"
"""A key of the run's identity."""
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_NOT_A_CLASS = re.compile(r"((train|test)(ing)?[-_ ]?)?(images|imgs)|(images|imgs)[-_ ]?(train|test)", re.IGNORECASE)
_WHAT = {"images": "images", "image table": "a table of images", "text": "text"}
_AS_TABLE = "if a table has their labels, pass it as --data, and the images' folder as --images"


@dataclass(frozen=True)
class Hints:
    is_image_table: bool | None = None
    as_released: bool = False
    """Read the data as the first release did, since a run of it may be resuming."""


@dataclass(frozen=True)
class DataPaths:
    kind: Kind
    train: Path
    val: Path | None = None
    test: Path | None = None
    images: Path | None = None
    detected: frozenset[str] = frozenset()
    """Which of `val` and `test` are a test split that no flag gave. Those often have no labels."""
    is_in_subfolder: bool = False
    findings: tuple[Finding, ...] = ()
    unused: tuple[Path, ...] = ()
    """Files and folders next to the splits that are not read."""
    origins: dict[Path, str] = field(default_factory=dict)
    """The address or the archive that each local copy is from."""

    def splits(self) -> dict[str, Path]:
        return {name: path for name in ("train", "val", "test") if (path := getattr(self, name))}

    def shown(self, text: Path | str) -> str:
        """With each local copy's path replaced by where it is from."""
        for copy in sorted(self.origins, reverse=True):
            text = str(text).replace(str(copy), self.origins[copy])
        return str(text)


def find_data(data: Path, val: Path | None, test: Path | None, images: Path | None, hints: Hints) -> DataPaths:
    for flag, path in (("--data", data), ("--val", val), ("--test", test), ("--images", images)):
        if path and not shards_of(path):
            _require(path, flag)
    _require_valid_links(data)
    folder = data if hints.as_released else _folder_of_splits(data)
    found = replace(_find(folder, val, test, hints), images=images, is_in_subfolder=folder != data)
    for split in found.splits().values():
        _require_valid_links(split)
    beside = _held_out_beside(data) if data == found.train else [Path(entry.path) for entry in entries_of(folder)]
    used = {file.resolve() for path in (*found.splits().values(), images) if path for file in (path, *shards_of(path))}
    return replace(found, unused=tuple(path for path in beside if path.resolve() not in used))


def require_one_subset(place: object, files: list[Path]) -> None:
    """`files` are relative. A dataset on the hub keeps each of its subsets in a folder."""
    trains = [file for file in named(TRAINING, files) if is_table(file) and len(file.parts) == 2]
    if len(subsets := sorted({file.parts[0] for file in trains})) > 1 and not named(TRAINING, [Path(subsets[0])]):
        cause = f"{place} has several subsets: {', '.join(subsets[:12])}."
        raise InputError(cause, f"choose one, as in --data {place}/{subsets[0]}")


def _folder_of_splits(data: Path) -> Path:
    """Datasets from the hub keep their splits one folder down, as data/train-00000-of-00001.parquet."""
    children = [Path(entry.path) for entry in entries_of(data)] if data.is_dir() else []
    if not children or any(is_table(child) or named(TRAINING, [child]) for child in children) or _has_images(data):
        return data
    inside = [Path(entry.path) for child in children if child.is_dir() for entry in entries_of(child)]
    shards = [path for path in named(TRAINING, inside) if is_table(path) and path.suffix.lower() != ".txt"]
    require_one_subset(data, [path.relative_to(data) for path in shards])
    return shards[0].parent if shards and splits_in(shards[0].parent, folders=False, files=True) else data


def _find(data: Path, val: Path | None, test: Path | None, hints: Hints) -> DataPaths:
    splits = _splits(data, hints)
    kind, findings = _kind(splits.train, "--data", hints), []
    if others := [path.name for path in splits.others if "submission" not in path.name.lower()]:
        cause = f"only the splits in {data} are read, and not {', '.join(others[:5])}."
        findings.append(Finding("files", "warning", cause, "to train on those too, put them in a folder train/."))
    for flag, path in (("--val", val), ("--test", test)):
        if path and (other := _kind(path, flag, hints)) != kind:
            cause = f"--data holds {_WHAT[kind]}, and {flag} {path} holds {_WHAT[other]}."
            raise InputError(cause, "use the same kind of data for both.")
    detected = set()
    if not val and splits.val and not _is_same(splits.val, test):
        if kind == "images" and not _has_images(splits.val):
            findings.append(not_for_validation(splits.val, "it has no class folders."))
        else:
            val = splits.val
            detected |= {"val"} if val == splits.test else set()
    if not test and splits.test and not _is_same(splits.test, val) and (kind != "images" or _has_images(splits.test)):
        test = splits.test
        detected.add("test")
    return DataPaths(kind, splits.train, val, test, detected=frozenset(detected), findings=tuple(findings))


def _splits(data: Path, hints: Hints) -> FoundSplits:
    if not data.is_dir():
        twin = re.sub(r"(?i)train(ing)?", "test", data.name).lower()
        return FoundSplits(data, test=only_test([path for path in _held_out_beside(data) if path.name.lower() == twin]))
    if not hints.is_image_table:
        return splits_in(data, folders=True, files=not _has_images(data)) or FoundSplits(data)
    if found := splits_in(data, folders=False, files=True):
        return found
    files = [Path(entry.path) for entry in entries_of(data) if is_table(Path(entry.path))]
    if len(files) > 1 and not all(file.suffix.lower() == ".parquet" for file in files):
        cause = f"{data} has several tables: {', '.join(file.name for file in files[:5])}."
        raise InputError(cause, "pass the one with the labels as --data.")
    return FoundSplits(files[0] if len(files) == 1 else data)


def _held_out_beside(data: Path) -> list[Path]:
    siblings = data.parent.glob("*.*") if data.is_file() and named(TRAINING, [data]) else ()
    return named_as_held_out([path for path in sorted(siblings) if path.suffix.lower() in tables.SUFFIXES])


def _is_same(path: Path, other: Path | None) -> bool:
    return other is not None and path.resolve() == other.resolve()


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
    has_tables = any(is_table(Path(entry)) for entry in entries)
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


def _has_images(folder: Path) -> bool:
    return any(Path(path).parent != folder for path in images_in(str(folder)))


def _kind(path: Path, flag: str, hints: Hints) -> Kind:
    if hints.is_image_table:
        return "image table"
    if path.is_dir() and _has_images(path):
        if not hints.as_released:
            _require_class_folders(path, flag)
        return "images"
    files = list(map(Path, files_in(str(path)))) if path.is_dir() else shards_of(path) or [path]
    if any(file.name.lower().endswith(SUFFIXES + UNSUPPORTED_SUFFIXES) for file in files):
        fix = f"arrange the images as FOLDER/CLASS/IMAGE and pass FOLDER; or, {_AS_TABLE}."
        raise InputError(f"{flag} {path} has no class folders with images.", fix)
    if first := next((file for file in files if is_table(file)), None):
        return "image table" if hints.is_image_table is None and _holds_images(first) else "text"
    if any(file.name.lower().endswith(tables.SUFFIXES) for file in files):
        return "text"
    if any(file.name.lower().endswith(_ARCHIVES) for file in files):
        if path.is_dir():
            raise InputError(f"{flag} {path} holds only an archive.", "pass a zip or tar file itself, or unpack it.")
        cause = f"{flag} {path} is an archive, and only zip and tar are read."
        raise InputError(cause, "unpack it (gunzip FILE or 7z x FILE), and pass the extracted file or folder.")
    if path.is_dir():
        fix = f"use one folder of images per class, or files of these types: {' '.join(tables.SUFFIXES)}"
        raise InputError(f"{flag} {path} holds no images and no text.", fix)
    return "text"  # the table reader gives a more specific error


def _require_class_folders(folder: Path, flag: str) -> None:
    children = [Path(entry.path) for entry in entries_of(folder)]
    odd = next((child for child in children if child.is_dir() and _NOT_A_CLASS.fullmatch(child.name)), None)
    if odd and (table := next((child for child in children if is_table(child) and child.suffix != ".txt"), None)):
        cause = f"{flag} {folder} has {odd.name}/ beside {table.name}, so its folders do not look like classes."
        raise InputError(cause, f"{_AS_TABLE}.")


def _holds_images(file: Path) -> bool:
    if file.suffix.lower() != ".parquet":
        return False
    try:
        columns, images = parquet.columns_of(file)
    except (InputError, OSError):  # the table reader gives a more specific error
        return False
    if images and (text := next((name for name in columns if names.fold(name) in names.TEXT), None)):
        cause = f"{file} has images in {images[0]!r}, and texts in {text!r}."
        raise InputError(cause, f"choose with --image-column {images[0]} or --text-column {text}.")
    return bool(images)
