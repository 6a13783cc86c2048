"""Indexes labeled images: one folder of them per class, or a table that names or holds them. Imports no torch."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress, islice, takewhile
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np

from kiln.console import phase
from kiln.data.discovery import DataPaths
from kiln.data.files import (
    SUFFIXES,
    cache_folder,
    cached,
    check_links,
    entries_of,
    hold,
    images_in,
    is_image,
    key_of,
    list_classes,
)
from kiln.data.index import DatasetIndex, IndexBuilder, key_of_bytes
from kiln.data.indexing import IndexedData, layout_of
from kiln.data.sampler import Unreadable
from kiln.data.spec import parse_split_name
from kiln.data.tables import METADATA, Layout, MixedTable, Row, Table, sample_mask
from kiln.data.tables.binary_formats import EMBEDDED
from kiln.data.tables.cells import as_label
from kiln.data.tables.layout import split_named
from kiln.data.vision.decoding import Bits, bits_in_use, check_bit_depth, read_header, read_image, unreadable
from kiln.errors import Finding, InputError
from kiln.settings import Settings

_FILES_PER_FOLDER, _ROWS_TRIED = 1000, 20

_VERSION = 4
_END_BYTES = 4096
_FILES_AT_ONCE = 256


class ImageFinder:
    """Finds an image in a folder or below it, by its path, its file name, or that name without the extension."""

    def __init__(self, folder: Path, has_splits: bool = False) -> None:
        self.folder, self._has_splits = folder, has_splits
        self._paths: dict[str, str] = {}
        self._namesakes: dict[str, list[str]] = {}
        for path in images_in(str(folder)) if folder.is_dir() else ():
            if (first := self._paths.setdefault(stem := _stem(_normalized(path)), path)) != path:
                self._namesakes.setdefault(stem, [first]).append(path)
        if not self._paths:
            raise InputError(f"--images {folder} holds no images.", "pass the folder or the archive that holds them.")

    @cached_property
    def siblings(self) -> dict[str, "ImageFinder"]:
        """By split: test_images, if this is train_images. The two may use the same names."""
        if not self._has_splits or not _split_in(self.folder.name):
            return {}
        rest = parse_split_name(self.folder.name)[1]
        others = [path for path in self.folder.parent.iterdir() if path.is_dir() and path != self.folder]
        alike = [path for path in others if _split_in(path.name) and parse_split_name(path.name)[1] == rest]
        return {_split_in(path.name): ImageFinder(path) for path in alike if any(images_in(str(path)))}

    def for_table(self, table: Table) -> "ImageFinder":
        if not self.siblings:
            return self
        first = [row.text for row in islice(table.rows(), _ROWS_TRIED) if isinstance(row, Row)]
        sibling = self.siblings.get(_split_in(table.files[0].name))
        return sibling if sibling and 2 * sum(bool(sibling.matches(name)) for name in first) > len(first) else self

    def matches(self, name: str, split: str = "") -> list[str]:
        """Those whose paths end most like `name`, which may be a path on another machine; then those of the split."""
        stem = _stem(name := _normalized(name))
        if stem not in self._namesakes:
            return [self._paths[stem]] if stem in self._paths else []
        likeness = {path: self._likeness(path, name, split) for path in self._namesakes[stem]}
        best = max(likeness.values())
        return [path for path, own in likeness.items() if own == best]

    def file_of(self, row: Row, table_folder: Path) -> Row | Unreadable:
        """A name is first taken as a path from the table, since each split's folder may have a 1.png."""
        table = table_folder / row.place.rpartition(":")[0]
        if len(found := self.matches(row.text, _split_in(row.place))) > 1 or table.name in METADATA:
            beside = os.path.normpath(table.parent / _normalized(row.text))
            found = [path for path in self.matches(beside) if os.path.normpath(path) == beside] or found
        if len(found) == 1:
            # One metadata file may list the images of all splits.
            top = split_named(_normalized(row.text).partition("/")[0]) if table.name in METADATA else "train"
            is_split = top != "train" and (table.parent / "train").is_dir()
            return row._replace(text=found[0], split=top if is_split else row.split)
        why = f"could be {found[0]} or {found[1]}" if found else f"is not in {self.folder}"
        return Unreadable(row.place, f"its image {row.text[:200]!r} {why}")

    def _likeness(self, path: str, name: str, split: str) -> tuple[int, bool, bool]:
        own = _normalized(path if is_image(name) else path.rpartition(".")[0])
        shared = sum(takewhile(bool, map(eq, own.split("/")[::-1], name.split("/")[::-1])))
        is_of_split = bool(split) and _split_in(str(Path(path).parent.relative_to(self.folder))) == split
        return shared, own == _normalized(f"{self.folder}/{name}"), is_of_split


def for_images(layout: Layout, finders: Sequence[ImageFinder]) -> Layout:
    def names_image(cell: str) -> bool:
        return cell == EMBEDDED or any(finder.matches(cell) for finder in finders)

    return replace(layout, images=True, pairs=False, names_image=names_image)


def list_table(
    table: Table, finders: Sequence[ImageFinder], cache: Path
) -> tuple[Iterator[Row | Unreadable], Callable[[], dict[str, list[str]]]]:
    """The rows, each with its file's path as its text; and how the table was read, once the rows have been."""

    def with_files(part: Table) -> Iterator[Row | Unreadable]:
        holder = next((each for each in finders if each.folder in part.files[0].parents), finders[0])
        finder = holder.for_table(part)
        return (finder.file_of(row, part.folder) if isinstance(row, Row) else row for row in part.rows())

    if finders:
        return table.rows(with_files) if isinstance(table, MixedTable) else with_files(table), table.all_read_as
    entry = cached(
        cache, key_of(map(Path.absolute, table.files), "embedded images", table.layout), lambda to: _extract(table, to)
    )
    hold(entry)
    return _extracted(entry), lambda: json.loads((entry / "read-as.json").read_text())


def _extract(table: Table, folder: Path) -> None:
    """The loader then reads them at random, which a Parquet file does not allow."""
    with (folder / "rows.jsonl").open("w") as listing:
        for number, row in enumerate(table.rows()):
            if isinstance(row, Row) and not row.image:
                row = Unreadable(row.place, "it only names its image, so --images must be that image's folder")
            if isinstance(row, Unreadable):
                print(json.dumps([row.name, row.cause]), file=listing)
                continue
            name = f"{number // _FILES_PER_FOLDER}/{number}-{re.sub(r'[^A-Za-z0-9.-]+', '_', row.place)[-80:]}"
            if not (folder / name).parent.exists():
                (folder / name).parent.mkdir()
            (folder / name).write_bytes(row.image or b"")
            label = getattr(row.label, "spelling", row.label)
            print(json.dumps([row.place, name, label, label != row.label, row.id, row.split, row.weight]), file=listing)
    (folder / "read-as.json").write_text(json.dumps(table.all_read_as()))


def _extracted(folder: Path) -> Iterator[Row | Unreadable]:
    with (folder / "rows.jsonl").open() as listing:
        for place, *rest in map(json.loads, listing):
            if rest[1:]:
                name, label, is_respelled, row_id, split, weight = rest
                label = as_label(label) if is_respelled else label
                yield Row(f"{folder}/{name}", label, place, id=row_id, split=split, weight=weight)
            else:
                yield Unreadable(place, rest[0])


def _split_in(name: str) -> str:
    return parse_split_name(name)[0] or ""


def _normalized(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/")


def _stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name


@dataclass(frozen=True)
class ImageIndex:
    samples: DatasetIndex
    paths: list[str]
    headers: np.ndarray
    """A row from `read_header` for each path."""
    findings: list[Finding] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def index_image_data(
    data: IndexedData[Any],
    settings: Settings,
    *,
    decode: bool = False,
    bits: Bits | None = None,
    layout: Layout | None = None,
) -> Bits:
    """Returns the bit depth of 16-bit images, which `bits` may fix. `decode` also finds truncated images."""
    cache = cache_folder(settings.cache)
    if data.found.kind == "images":
        data.index_folders(lambda sources, flag: _index_folders(data, sources, flag, cache, decode=decode))
    else:
        has_splits = len(data.found.splits()) > 1
        finders = {found.images: ImageFinder(found.images, has_splits) for found in data.sources() if found.images}
        every = [each for finder in finders.values() for each in (finder, *finder.siblings.values())]
        data.open_tables(for_images(layout or layout_of(settings), every))
        data.index_tables(lambda table: _index_table(table, list(finders.values()), cache, decode=decode))
        siblings = {each.folder.resolve() for each in every[1:]}
        used = {every[0].for_table(table).folder.resolve() for table in data.tables.values() if siblings}
        data.found = replace(data.found, unused=tuple(path for path in data.found.unused if path.resolve() not in used))
    headers = np.concatenate([index.headers for name, index in data.indexes.items() if name != "test"])
    bits = bits or bits_in_use(headers)
    data.spec = replace(data.spec, bit_depth=bits)
    data.findings += [finding for index in data.indexes.values() for finding in index.findings]
    data.findings += check_bit_depth(headers, bits)
    return bits


def _index_folders(
    data: IndexedData[Any], sources: list[DataPaths], flag: str, cache: Path, *, decode: bool
) -> ImageIndex:
    rows, findings, unused = list[Row](), list[Finding](), list[str]()
    for found in sources:
        listed, others = list_classes(found.train, flag, found.excluded)
        own = [Row(path, name, "", weight=found.source.weight) for name, paths in listed.items() for path in paths]
        if flag == "--data":
            data.require_no_test_split(found, (row.text for row in own), are_documents=False)
        rows += compress(own, sample_mask(len(own), found.source.limit)) if found.source.limit else own
        findings += [*_check_layout(found.train, listed), *check_links(others)]
        unused += others
    key = repr([(found.train, found.source.limit, found.source.weight) for found in sources])
    return replace(_index_files(rows, IndexBuilder(), cache, key, decode=decode), findings=findings, unused=unused)


def _index_table(table: Table, finders: list[ImageFinder], cache: Path, *, decode: bool) -> ImageIndex:
    builder, readable = IndexBuilder(table.label_columns), []
    rows, read_as = list_table(table, finders, cache)
    for row in rows:
        if isinstance(row, Unreadable):
            builder.skip(row)
        else:
            readable.append(row)
    key = key_of(table.files, table.layout)
    index = _index_files(readable, builder, cache, key, decode=decode, numeric_order=True)
    return replace(index, samples=replace(index.samples, read_as=read_as()))


def _index_files(
    rows: list[Row], builder: IndexBuilder, cache: Path, key: str, *, decode: bool, numeric_order: bool = False
) -> ImageIndex:
    """Reads each file's header, and hashes its first and last bytes. `key` stands for the rest of the rows."""
    paths = [row.text for row in rows]

    def fill(entry: Path) -> None:
        headers = np.zeros((len(paths), 5), np.int32)

        def look(place: int) -> None:
            headers[place] = read_header(paths[place])
            if decode:
                read_image(paths[place])

        found = _keys(paths, look)
        for row, each in zip(rows, found, strict=True):
            if isinstance(each, Unreadable):
                builder.skip(each)
            else:
                builder.add(row, each)
        builder.build(numeric_order=numeric_order).save(entry)
        np.save(entry / "readable.npy", places := np.flatnonzero([isinstance(each, int) for each in found]))
        np.save(entry / "headers.npy", headers[places])

    entry = cached(cache, key_of(paths, "pictures", _VERSION, decode, key), fill)
    readable = [paths[place] for place in np.load(entry / "readable.npy")]
    return ImageIndex(DatasetIndex.load(entry), readable, np.load(entry / "headers.npy"))


def _check_layout(folder: Path, listed: dict[str, list[str]]) -> Iterator[Finding]:
    inside = [entries_of(entry.path) for entry in entries_of(folder) if Path(entry).is_dir()]
    loose = [entry for entry in entries_of(folder) if entry.name.lower().endswith(SUFFIXES)]
    bare = [entry for entries in inside for entry in entries if "." not in entry.name and Path(entry).is_file()]
    for files, what in ((loose, "images are not in a class folder"), (bare, "files have no extension")):
        if files:
            cause = f"{len(files):,} {what}, and are not read, such as {files[0].path}."
            yield Finding("files", "warning", cause, "if they are samples, move or rename them.")
    shared = set.intersection(*({entry.name for entry in entries if os.path.isdir(entry)} for entries in inside))  # noqa: PTH112
    if len(listed) > 1 and len(shared) > 1:
        classes, folders = " and ".join(list(listed)[:3]), ", ".join(sorted(shared)[:3])
        cause = f"{classes} are treated as classes, and each has folders {folders}."
        yield Finding("split", "warning", cause, "if they are splits, pass them as --data and --val.")


def _keys(paths: list[str], read: Callable[[int], object]) -> list[int | Unreadable]:
    found = list(_in_parallel(lambda place: _quick_key(paths[place], partial(read, place)), range(len(paths))))
    seen = Counter(found)
    # Files that are alike at both ends may still differ in the middle.
    return [
        key_of_bytes(Path(path).read_bytes()) if isinstance(key, int) and seen[key] > 1 else key
        for path, key in zip(paths, found, strict=True)
    ]


def _quick_key(path: str, read: Callable[[], object]) -> int | Unreadable:
    try:
        read()
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            ends = file.read(_END_BYTES) + os.pread(file.fileno(), _END_BYTES, max(0, size - _END_BYTES))
    except Exception as error:
        return unreadable(path, error)
    return key_of_bytes(b"%d " % size + ends)


def _in_parallel(look: Callable[[int], int | Unreadable], places: range) -> Iterator[int | Unreadable]:
    parts = (places[start : start + _FILES_AT_ONCE] for start in places[::_FILES_AT_ONCE])
    pool = ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0))))
    try:
        with phase("indexing the data", "images", len(places)) as indexing:
            for found in pool.map(lambda part: list(map(look, part)), parts):
                indexing.done += len(found)
                yield from found
    finally:
        pool.shutdown(cancel_futures=True)
