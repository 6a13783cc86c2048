"""Finds the training, validation and test splits in a folder, by their names. Imports no torch."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kiln.data import tables
from kiln.data.folders import entries_of
from kiln.data.tables.formats import PROSE
from kiln.errors import InputError

TRAINING, TEST = "train|training", "test|testing"
_VALIDATION = ("val|valid|validation", "dev|eval")
"""In order of preference."""
_SHARD = re.compile(r"(.+)-\d+-of-\d+(-[0-9a-f]+)?(\.\w+)")


@dataclass(frozen=True)
class FoundSplits:
    train: Path
    val: Path | None = None
    test: Path | None = None
    others: list[Path] = field(default_factory=list)
    excluded: tuple[Path, ...] = ()
    """Within `train`."""


def splits_in(folder: Path, *, folders: bool, files: bool) -> FoundSplits | None:
    """`folders` and `files` say what a split may be. Numbered shards become one pattern, as in train-*-of-*.parquet."""
    children = [Path(entry.path) for entry in entries_of(folder)]
    subfolders = [child for child in children if child.is_dir() and folders]
    table_files = _with_shards_joined([child for child in children if is_table(child) and files])
    for paths in (subfolders, table_files):
        trains = named(TRAINING, paths)
        held_out = named_as_held_out(paths)
        # With no validation split beside it, `train` may be a class (the vehicle) or just a word in a file name.
        is_plain_file = paths is table_files and any(re.fullmatch(TRAINING, path.stem.lower()) for path in trains)
        if trains and (held_out or is_plain_file or len(paths) == 1):
            others = [path for path in paths if path not in (*trains, *held_out)]
            return FoundSplits(_only(trains), _validation(paths), only_test(paths), others)
    return None


def beside_held_out(folder: Path, *, files: bool) -> FoundSplits:
    """In a folder with no split named train, all is training data that is not named as another split."""
    children = [Path(entry.path) for entry in entries_of(folder)]
    found = [child for child in children if child.is_dir() or (files and is_table(child))]
    held_out = [path for path in named_as_held_out(found) if _may_be_split(path)]
    if len(held_out) == len(found):
        held_out = named(TEST, held_out)
    if not held_out or len(held_out) == len(found):
        return FoundSplits(folder)
    splits, rest = _with_shards_joined(held_out), [path for path in found if path not in held_out]
    if len(rest) == 1 and rest[0].is_file():
        return FoundSplits(rest[0], _validation(splits), only_test(splits))
    return FoundSplits(folder, _validation(splits), only_test(splits), excluded=tuple(held_out))


def _may_be_split(path: Path) -> bool:
    """A folder of samples may be a class, and unit-test.txt is a document."""
    if path.is_dir():
        inside = [Path(entry.path) for entry in entries_of(path)]
        return any(each.is_dir() or (is_table(each) and each.suffix.lower() not in PROSE) for each in inside)
    return path.suffix.lower() not in PROSE or bool(named_as_held_out([Path(path.stem)]) and "." not in path.stem)


def require_no_test_split(folder: Path, files: Iterable[str | Path], *, are_documents: bool = False) -> None:
    """Checks the files that would be trained on, wherever in the folder they lie."""
    if named(TRAINING, [folder.resolve()]):
        return
    listed = list(map(str, files))
    parents = [Path(parent).relative_to(folder) for parent in set(map(os.path.dirname, listed))]
    places = {folder / each for parent in parents for each in (parent, *parent.parents)}
    tests = [place for place in places - {folder} if re.fullmatch(TEST, place.name.lower())]
    if are_documents:  # a manual may have a chapter on tests
        tests = [place for place in tests if place.parent == folder]
    elif listed[1:]:
        found = [Path(file) for file in listed if file.lower().endswith(tables.SUFFIXES)]
        tests += named(TEST, [file for file in found if file.suffix.lower() not in PROSE])
    if tests:
        cause = f"{min(tests)} looks like test data, and would be trained on."
        fix = f"move it out, or pass it as --test; to train on it, put all the data in a folder {folder / 'train'}."
        raise InputError(cause, fix)


def _validation(paths: list[Path]) -> Path | None:
    return next((_only(found) for names in _VALIDATION if (found := named(names, paths))), None)


def only_test(paths: list[Path]) -> Path | None:
    return found[0] if len(found := named(TEST, paths)) == 1 else None


def named(names: str, paths: list[Path]) -> list[Path]:
    """The paths named after a split. A table's name may be longer: reviews_train.csv, train-00000-of-00001.parquet."""
    pattern = re.compile(rf"({names})(\.md)?|(.+[-_.])?({names})([-_.].+)?\.(?!md$)\w+", re.IGNORECASE)
    return [path for path in paths if pattern.fullmatch(path.name)]


def named_as_held_out(paths: list[Path]) -> list[Path]:
    return named("|".join((*_VALIDATION, TEST)), paths)


def is_table(path: Path) -> bool:
    return (
        path.suffix.lower() in tables.SUFFIXES
        and path.stem.lower() not in ("readme", "license")
        and (not re.fullmatch(r"dataset_infos?\.json", path.name))
    )


def _with_shards_joined(paths: list[Path]) -> list[Path]:
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        shard = _SHARD.fullmatch(path.name)
        groups.setdefault(path.with_name(f"{glob.escape(shard[1])}-*-of-*{shard[3]}") if shard else path, []).append(
            path
        )
    return [pattern if members[1:] else members[0] for pattern, members in groups.items()]


def _only(found: list[Path]) -> Path:
    if len(found) > 1:
        cause = f"{found[0].parent} has both {found[0].name} and {found[1].name}."
        raise InputError(cause, "choose the files with --data and --val, or put shards in train/ and val/.")
    return found[0]
