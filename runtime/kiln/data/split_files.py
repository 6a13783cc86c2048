"""Tells a folder's training, validation and test splits by their names. Imports no torch."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kiln.data import tables
from kiln.data.files import entries_of, images_in
from kiln.data.spec import parse_split_name
from kiln.data.tables.table import METADATA, PROSE
from kiln.errors import InputError

_SHARD = re.compile(r"(.+)-\d+-of-\d+(-[0-9a-f]+)?(\.\w+)")


@dataclass(frozen=True)
class FoundSplits:
    train: Path
    val: Path | None = None
    test: Path | None = None
    others: list[Path] = field(default_factory=list)
    excluded: tuple[Path, ...] = ()
    """Within `train`."""


def children_of(folder: Path) -> list[Path]:
    return list(map(Path, entries_of(folder)))


def has_nested_images(folder: Path) -> bool:
    return any(Path(path).parent != folder for path in images_in(str(folder)))


def is_table(path: Path) -> bool:
    is_about_the_data = path.stem.lower() in ("readme", "license") or re.fullmatch(r"dataset_infos?\.json", path.name)
    return path.suffix.lower() in tables.SUFFIXES and not is_about_the_data


def named(paths: Iterable[Path], *splits: str) -> list[Path]:
    """The paths that are named after one of these splits.

    A table's name may say more: reviews_train.csv. A folder may be a class, such as test_tube, so its name may say more
    only if another split's says the same: seg_train and seg_test.
    """
    parsed = {path: parse_split_name(path.stem if is_table(path) else path.name) for path in paths}
    splits_by_rest: dict[str, set[str]] = {}
    for split, rest in parsed.values():
        if split:
            splits_by_rest.setdefault(rest, set()).add(split)
    return [
        path
        for path, (split, rest) in parsed.items()
        if split in splits and (not rest or len(splits_by_rest[rest]) > 1 or (is_table(path) and path.suffix != ".md"))
    ]


def find_splits(data: Path, *, is_image_table: bool) -> FoundSplits:
    if not data.is_dir():
        name = parse_split_name(data.stem)[1]
        tests = [path for path in named(held_out_beside(data), "test") if path.suffix.lower() == data.suffix.lower()]
        return FoundSplits(data, test=_if_one([path for path in tests if parse_split_name(path.stem)[1] == name]))
    has_tables = is_image_table or not has_nested_images(data)
    if found := _with_train_split(data, folders=not is_image_table, files=has_tables):
        return found
    if not is_image_table:
        return _without_train_split(data, files=has_tables)
    children = children_of(data)
    if metadata := [child for child in children if child.name in METADATA]:
        return FoundSplits(metadata[0])
    if not (files := list(filter(is_table, children))):
        return _with_train_split(data, folders=True, files=False) or _without_train_split(data, files=False)
    if len(files) > 1 and not all(file.suffix.lower() == ".parquet" for file in files):
        cause = f"{data} has several tables: {', '.join(file.name for file in files[:5])}."
        raise InputError(cause, "pass the one with the labels as --data.")
    return _without_train_split(data, files=True) if len(files) > 1 else FoundSplits(files[0])


def held_out_beside(data: Path) -> list[Path]:
    siblings = data.parent.glob("*.*") if data.is_file() and named([data], "train") else ()
    return named(filter(is_table, sorted(siblings)), "val", "test")


def held_out_in(folder: Path, *, files: bool = True) -> list[Path]:
    """Of a folder with no split named train. Something is always left to train on."""
    found = [child for child in children_of(folder) if child.is_dir() or (files and is_table(child))]
    for splits in (("val", "test"), ("test",)):
        if len(held_out := list(filter(_may_be_split, named(found, *splits)))) < len(found):
            return held_out
    return []


def folder_of_splits(data: Path) -> Path:
    """The splits may lie further down: in the folder that an archive made, or as the Hub's data/train-*.parquet."""
    children = children_of(data) if data.is_dir() else []
    if not children or any(map(is_table, children)) or named(children, "train"):
        return data
    folders = [child for child in children if child.is_dir()]
    if len(folders) == 1:
        inner = folder_of_splits(folders[0])
        if inner.name == data.name or _with_train_split(inner, folders=True, files=False):
            return inner
    if has_nested_images(data):
        return data
    inside = [path for folder in folders for path in children_of(folder) if is_table(path)]
    shards = [path for path in named(inside, "train") if path.suffix.lower() != ".txt"]
    require_one_subset(data, [path.relative_to(data) for path in shards])
    return shards[0].parent if shards and _with_train_split(shards[0].parent, folders=False, files=True) else data


def require_one_subset(place: object, files: list[Path]) -> None:
    """`files` are relative. A dataset on the Hub keeps each of its subsets in a folder."""
    trains = [file for file in named(filter(is_table, files), "train") if len(file.parts) == 2]
    if len(subsets := sorted({file.parts[0] for file in trains})) > 1 and not named([Path(subsets[0])], "train"):
        cause = f"{place} has several subsets: {', '.join(subsets[:12])}."
        raise InputError(cause, f"choose one, as in --data {place}/{subsets[0]}")


def require_no_test_split(folder: Path, files: Iterable[str | Path], *, are_documents: bool = False) -> None:
    """Checks the files that would be trained on, wherever in the folder they lie."""
    if named([folder.resolve()], "train"):
        return
    listed = list(map(str, files))
    parents = [Path(parent).relative_to(folder) for parent in set(map(os.path.dirname, listed))]
    tests = named({folder / each for parent in parents for each in (parent, *parent.parents)} - {folder}, "test")
    if are_documents:  # a manual may have a chapter on tests
        tests = [place for place in tests if place.parent == folder]
    elif len(listed) > 1:
        found = [Path(file) for file in listed if file.lower().endswith(tables.SUFFIXES)]
        tests += named([file for file in found if file.suffix.lower() not in PROSE], "test")
    if tests:
        cause = f"{min(tests)} looks like test data, and would be trained on."
        fix = f"move it out, or pass it as --test; to train on it, put all the data in a folder {folder / 'train'}."
        raise InputError(cause, fix)


def _with_train_split(folder: Path, *, folders: bool, files: bool) -> FoundSplits | None:
    """`folders` and `files` say what a split may be."""
    children = children_of(folder)
    subfolders = [child for child in children if folders and child.is_dir()]
    table_files = join_shards([child for child in children if files and is_table(child)])
    for paths in (subfolders, table_files):
        trains, held_out = named(paths, "train"), named(paths, "val", "test")
        # With no other split beside it, `train` may be a class (the vehicle) or just a word in a file name.
        is_plain_file = paths is table_files and any(not parse_split_name(path.stem)[1] for path in trains)
        if trains and (held_out or is_plain_file or len(paths) == 1):
            found = (_only(trains), _validation(paths), _if_one(named(paths, "test")))
            train, val, test = (path and _unwrapped(path) for path in found)
            assert train
            return FoundSplits(train, val, test, [path for path in paths if path not in (*trains, *held_out)])
    return None


def _without_train_split(folder: Path, *, files: bool) -> FoundSplits:
    """All is training data that is not named as another split."""
    if not (held_out := held_out_in(folder, files=files)):
        return FoundSplits(folder)
    splits = join_shards(held_out)
    val, test = _validation(splits), _if_one(named(splits, "test"))
    rest = [path for path in children_of(folder) if path not in held_out and (path.is_dir() or is_table(path))]
    if files and len(rest) == 1 and rest[0].is_file():
        return FoundSplits(rest[0], val, test)
    return FoundSplits(folder, val, test, excluded=tuple(held_out))


def _may_be_split(path: Path) -> bool:
    """A folder of samples may be a class, and unit-test.txt is a document."""
    if path.is_dir():
        return any(each.is_dir() or (is_table(each) and each.suffix.lower() not in PROSE) for each in children_of(path))
    return path.suffix.lower() not in PROSE or not parse_split_name(path.stem)[1]


def _unwrapped(split: Path) -> Path:
    """Unpacking seg_train.zip into a folder of its name gives seg_train/seg_train."""
    inside = children_of(split) if split.is_dir() else []
    is_wrapper = len(inside) == 1 and inside[0].is_dir() and inside[0].name == split.name
    return inside[0] if is_wrapper else split


def join_shards(paths: list[Path]) -> list[Path]:
    """Numbered shards become one pattern, as in train-*-of-*.parquet."""
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        shard = _SHARD.fullmatch(path.name)
        pattern = path.with_name(f"{glob.escape(shard[1])}-*-of-*{shard[3]}") if shard else path
        groups.setdefault(pattern, []).append(path)
    return [pattern if len(members) > 1 else members[0] for pattern, members in groups.items()]


def _validation(paths: list[Path]) -> Path | None:
    found = named(paths, "val")
    preferred = [path for path in found if re.search("(?<!e)val", path.name.lower())]  # over dev and eval
    return _only(preferred or found) if found else None


def _if_one(found: list[Path]) -> Path | None:
    return found[0] if len(found) == 1 else None


def _only(found: list[Path]) -> Path:
    if len(found) > 1:
        cause = f"{found[0].parent} has both {found[0].name} and {found[1].name}."
        raise InputError(cause, "choose the files with --data and --val, or put shards in train/ and val/.")
    return found[0]
