"""Finds whether a path holds images or text, and which files make up each split. Imports no torch."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from kiln.data import tables
from kiln.data.files import MOUNT_THE_TARGET, SUFFIXES, UNSUPPORTED_SUFFIXES, entries_of, files_in, images_in
from kiln.data.spec import SPLITS, Kind, SourceSpec, parse_split_name
from kiln.data.tables import METADATA, PROSE, shards_of
from kiln.data.tables.binary_formats import columns_of
from kiln.data.tables.cells import LABEL_NAMES, MORE_LABEL_NAMES, QUANTITY_NAMES, TEXT_NAMES, fold
from kiln.errors import Finding, InputError
from kiln.settings.value_types import DataSource

_SHARD = re.compile(r"(.+)-\d+-of-\d+(-[0-9a-f]+)?(\.\w+)")

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_NOT_A_CLASS = re.compile(r"((train|test)(ing)?[-_ ]?)?(images|imgs)|(images|imgs)[-_ ]?(train|test)", re.IGNORECASE)
_WHAT = {"images": "images", "image table": "a table of images", "text": "text"}
_AS_TABLE = "if a table has their labels, pass it as --data, and the images' folder as --images"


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


@dataclass(frozen=True)
class DataPaths:
    kind: Kind
    train: Path
    val: Path | None = None
    test: Path | None = None
    images: Path | None = None
    excluded: tuple[Path, ...] = ()
    """What lies within `train`, and is not trained on."""
    source: DataSource = DataSource(Path())  # noqa: RUF009  (a tuple)
    """--data, as a local path."""
    mixed_in: tuple["DataPaths", ...] = ()
    """Of each further --data."""
    detected: frozenset[str] = frozenset()
    """Which of `val`, `test` and `images` no flag gave."""
    findings: tuple[Finding, ...] = ()
    unused: tuple[Path, ...] = ()
    """Files and folders next to the splits that are not read."""
    origins: dict[Path, str] = field(default_factory=dict)
    """The address or the archive that each local copy is from."""

    def splits(self) -> dict[str, Path]:
        return {name: path for name in SPLITS if (path := getattr(self, name))}

    def only(self, place: Path) -> "DataPaths":
        """One of the splits, as a dataset of its own."""
        whole = self if place == self.train else replace(self, source=DataSource(place), mixed_in=(), excluded=())
        return replace(whole, train=place, val=None, test=None)

    def may_lack_labels(self, name: str) -> bool:
        return name in self.detected and (name == "test" or bool(named([self.splits()[name]], "test")))

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self.source.place)

    def shown(self, text: Path | str) -> str:
        """With each local copy's path replaced by where it is from."""
        for copy in sorted(self.origins, reverse=True):
            text = str(text).replace(str(copy), self.origins[copy])
        return str(text)


def find_data(
    data: Path,
    val: Path | None = None,
    test: Path | None = None,
    images: Path | None = None,
    *,
    is_image_table: bool | None = None,
    stored: SourceSpec | None = None,
    separates_splits: bool = True,
) -> DataPaths:
    """With `stored`, the splits are those that a run began with, whatever else has come to lie there."""
    for flag, path in (("--data", data), ("--val", val), ("--test", test), ("--images", images)):
        if path and not shards_of(path):
            _require(path, flag)
    _require_valid_links(data)
    if stored and (train := _within(data, stored.train)):
        folder, own_images = data, _within(data, stored.images)
        excluded = tuple(path for name in stored.excluded if (path := _within(data, name)))
        if separates_splits and train == data and data.is_dir():
            excluded += tuple(held_out_in(data))  # a test file may have been put there since
        splits = FoundSplits(train, _within(data, stored.val), _within(data, stored.test), excluded=excluded)
    else:
        folder, own_images = folder_of_splits(data), None if is_image_table is False else _image_folder(data)
        splits = find_splits(folder, is_image_table=bool(is_image_table or own_images))
        # A split that a flag names is no training data, even if it lies among that.
        inside = (splits.train / os.path.relpath(path, splits.train) for path in (val, test) if path)
        splits = replace(splits, excluded=(*splits.excluded, *(path for path in inside if _is_in(path, splits.train))))
    found = _find(splits, val, test, True if own_images else is_image_table, is_new=not stored)
    found = replace(found, images=images or own_images, source=DataSource(data))
    if own_images and not images:
        found = replace(found, detected=found.detected | {"images"})
    for split in found.splits().values():
        _require_valid_links(split)
    if data == found.train:
        beside = [*held_out_beside(data), *dict.fromkeys(found.excluded)]
    else:
        beside = [path for path in children_of(folder) if not _is_in(found.train, path)]
    used = {file.resolve() for path in (*found.splits().values(), images) if path for file in (path, *shards_of(path))}
    return replace(found, unused=tuple(path for path in beside if path.resolve() not in used))


def _within(data: Path, relative: str | None) -> Path | None:
    path = Path(os.path.normpath(data / relative)) if relative not in (None, ".") else data
    return path if relative and (path.exists() or shards_of(path)) else None


def _is_in(path: Path, folder: Path) -> bool:
    return folder in path.parents and ".." not in path.relative_to(folder).parts


def _image_folder(data: Path) -> Path | None:
    """The folder of a dataset in Datasets' `imagefolder` layout, unless its class folders have the only labels."""
    folder = data if data.is_dir() else data.parent
    places = [folder, *named(sorted(folder.iterdir()), "train")] if data.is_dir() else [folder]
    files = (place / name for place in places for name in METADATA if data.is_dir() or name == data.name)
    if not (file := next(filter(Path.is_file, files), None)) or "file_name" not in (keys := _keys_of(file)):
        return None
    has_labels = any(fold(key) in LABEL_NAMES | MORE_LABEL_NAMES | QUANTITY_NAMES for key in keys)
    folders = [Path(entry) for entry in entries_of(file.parent) if entry.is_dir()]
    classes = set(folders) - set(named(folders, *SPLITS))
    return folder if has_labels or len(classes) < 2 or not data.is_dir() else None


def _keys_of(file: Path) -> list[str]:
    if file.suffix == ".parquet":
        return columns_of(file)[0]
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        first = lines.readline(1 << 16)
    return re.findall(r'"([^"]+)"\s*:', first) if file.suffix == ".jsonl" else re.findall(r'[^",;\t\r\n]+', first)


def _find(
    splits: FoundSplits, val: Path | None, test: Path | None, is_image_table: bool | None, *, is_new: bool
) -> DataPaths:
    kind, findings = _kind(splits.train, "--data", is_image_table), []
    if others := [path.name for path in splits.others if "submission" not in path.name.lower()]:
        cause = f"only the splits in {splits.train.parent} are read, and not {', '.join(others[:5])}."
        findings.append(Finding("files", "warning", cause, "to train on those too, put them in a folder train/."))
    for flag, path in (("--data", splits.train), ("--val", val), ("--test", test)):
        if path and flag != "--data" and (other := _kind(path, flag, is_image_table)) != kind:
            cause = f"--data holds {_WHAT[kind]}, and {flag} {path} holds {_WHAT[other]}."
            raise InputError(cause, "use the same kind of data for both.")
        if path and kind == "images" and is_new:
            _require_class_folders(path, flag)
    detected = set()
    if not val and splits.val and not _is_same(splits.val, test):
        if kind == "images" and not has_nested_images(splits.val):
            findings.append(not_for_validation(splits.val, "it has no class folders."))
        else:
            val = splits.val
            detected.add("val")
    if (
        not test
        and splits.test
        and not _is_same(splits.test, val)
        and (kind != "images" or has_nested_images(splits.test))
    ):
        test = splits.test
        detected.add("test")
    return DataPaths(
        kind, splits.train, val, test, excluded=splits.excluded, detected=frozenset(detected), findings=tuple(findings)
    )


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
    if has_tables and not has_nested_images(folder):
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


def _kind(path: Path, flag: str, is_image_table: bool | None) -> Kind:
    if is_image_table:
        return "image table"
    if path.is_dir() and has_nested_images(path):
        return "images"
    files = list(map(Path, files_in(str(path)))) if path.is_dir() else shards_of(path) or [path]
    if any(file.name.lower().endswith(SUFFIXES + UNSUPPORTED_SUFFIXES) for file in files):
        fix = f"arrange the images as FOLDER/CLASS/IMAGE and pass FOLDER; or, {_AS_TABLE}."
        raise InputError(f"{flag} {path} has no class folders with images.", fix)
    if first := next((file for file in files if is_table(file)), None):
        return "image table" if is_image_table is None and _holds_images(first) else "text"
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
    children = children_of(folder)
    odd = next((child for child in children if child.is_dir() and _NOT_A_CLASS.fullmatch(child.name)), None)
    if odd and (table := next((child for child in children if is_table(child) and child.suffix != ".txt"), None)):
        cause = f"{flag} {folder} has {odd.name}/ beside {table.name}, so its folders do not look like classes."
        raise InputError(cause, f"{_AS_TABLE}.")


def _holds_images(file: Path) -> bool:
    if file.suffix.lower() != ".parquet":
        return False
    try:
        columns, images = columns_of(file)
    except (InputError, OSError):  # the table reader gives a more specific error
        return False
    if images and (text := next((name for name in columns if fold(name) in TEXT_NAMES), None)):
        cause = f"{file} has images in {images[0]!r}, and texts in {text!r}."
        raise InputError(cause, f"choose with --image-column {images[0]} or --text-column {text}.")
    return bool(images)
