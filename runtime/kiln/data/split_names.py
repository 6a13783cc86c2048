"""Finds the training, validation and test splits in a folder, by their names. Imports no torch."""

import glob
import re
from dataclasses import dataclass, field
from pathlib import Path

from kiln.data import tables
from kiln.data.folders import entries_of
from kiln.errors import InputError

TRAINING, TEST = "train|training", "test|testing"
_HELD_OUT = ("val|valid|validation", "dev|eval", TEST)
"""In order of preference."""
_SHARD = re.compile(r"(.+)-\d+-of-\d+(-[0-9a-f]+)?(\.\w+)")


@dataclass(frozen=True)
class FoundSplits:
    train: Path
    val: Path | None = None
    test: Path | None = None
    """It is `val` too, if there is no other."""
    others: list[Path] = field(default_factory=list)


def splits_in(folder: Path, *, folders: bool, files: bool) -> FoundSplits | None:
    """`folders` and `files` say what a split may be. Numbered shards become one pattern, as in train-*-of-*.parquet."""
    children = [Path(entry.path) for entry in entries_of(folder)]
    subfolders = [child for child in children if child.is_dir() and folders]
    table_files = _with_shards_joined([child for child in children if is_table(child) and files])
    for paths in (subfolders, table_files):
        trains = named(TRAINING, paths)
        held_outs = [found for names in _HELD_OUT if (found := named(names, paths))]
        # With no validation split beside it, `train` may be a class (the vehicle) or just a word in a file name.
        is_plain_file = paths is table_files and any(re.fullmatch(TRAINING, path.stem.lower()) for path in trains)
        if trains and (held_outs or is_plain_file or len(paths) == 1):
            splits = {*trains, *(path for found in held_outs for path in found)}
            others = [path for path in paths if path not in splits]
            return FoundSplits(_only(trains), _only(held_outs[0]) if held_outs else None, only_test(paths), others)
    return None


def only_test(paths: list[Path]) -> Path | None:
    return found[0] if len(found := named(TEST, paths)) == 1 else None


def named(names: str, paths: list[Path]) -> list[Path]:
    """The paths named after a split. A table's name may be longer: reviews_train.csv, train-00000-of-00001.parquet."""
    pattern = re.compile(rf"({names})(\.md)?|(.+[-_.])?({names})([-_.].+)?\.(?!md$)\w+", re.IGNORECASE)
    return [path for path in paths if pattern.fullmatch(path.name)]


def named_as_held_out(paths: list[Path]) -> list[Path]:
    return named("|".join(_HELD_OUT), paths)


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
