"""Indexes labeled images: one folder of them per class, or a table of them. Imports no torch."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kiln.data.cache import cache_folder, cached, key_of
from kiln.data.folders import SUFFIXES, check_links, entries_of, list_classes
from kiln.data.index import DatasetIndex, IndexBuilder, key_of_bytes
from kiln.data.indexing import IndexedData, layout_of
from kiln.data.loading.source import Unreadable
from kiln.data.tables import Layout, Table
from kiln.data.vision.bit_depth import bits_in_use, check_bit_depth
from kiln.data.vision.decoding import read_header, read_image, unreadable
from kiln.data.vision.table import ImageFinder, for_images, list_table
from kiln.settings import Settings
from kiln.system.checks.finding import Finding
from kiln.utils.phases import phase

_VERSION = 4
_END_BYTES = 4096
_FILES_AT_ONCE = 256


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
    bits: int | None = None,
    layout: Layout | None = None,
) -> int:
    """Returns the bit depth of 16-bit images, which `bits` may fix. `decode` also finds truncated images."""
    cache = cache_folder(settings.cache)
    if data.found.kind == "images":
        data.index_folders(lambda folder, flag: _index_folder(folder, flag, cache, decode=decode))
    else:
        finder = ImageFinder(data.found.images) if data.found.images else None
        has_splits = finder and len(data.found.splits()) > 1
        finders = [finder, *(finder.siblings.values() if has_splits else ())] if finder else []
        data.open_tables(for_images(layout or layout_of(settings), finders))
        data.index_tables(
            lambda table: _index_table(
                table, finder.for_table(table) if finder and has_splits else finder, cache, decode=decode
            )
        )
        used = {finder.for_table(table).folder.resolve() for table in data.tables.values() if finder and has_splits}
        data.found = replace(data.found, unused=tuple(path for path in data.found.unused if path.resolve() not in used))
    headers = np.concatenate([index.headers for name, index in data.indexes.items() if name != "test"])
    bits = bits or bits_in_use(headers)
    data.findings += [finding for index in data.indexes.values() for finding in index.findings]
    data.findings += check_bit_depth(headers, bits)
    return bits


def _index_folder(folder: Path, flag: str, cache: Path, *, decode: bool) -> ImageIndex:
    listed, unused = list_classes(folder, flag)
    paths = [path for members in listed.values() for path in members]
    labels = (name for name, members in listed.items() for _ in members)
    index = _index_files(paths, labels, IndexBuilder(), cache, decode=decode)
    return replace(index, findings=[*_check_layout(folder, listed), *check_links(unused)], unused=unused)


def _index_table(table: Table, finder: ImageFinder | None, cache: Path, *, decode: bool) -> ImageIndex:
    builder, paths, labels = IndexBuilder(table.label_columns), [], []
    rows, read_as = list_table(table, finder, cache)
    for row in rows:
        if isinstance(row, Unreadable):
            builder.skip(row)
        else:
            paths.append(row.text)
            labels.append(row.label)
    index = _index_files(paths, labels, builder, cache, decode=decode, key=key_of(table.files, table.layout))
    return replace(index, samples=replace(index.samples, read_as=read_as()))


def _index_files(
    paths: list[str], labels: Iterable[str | None], builder: IndexBuilder, cache: Path, *, decode: bool, key: str = ""
) -> ImageIndex:
    """Reads each file's header, and hashes its first and last bytes. A table's `key` stands for its labels."""

    def fill(entry: Path) -> None:
        headers = np.zeros((len(paths), 5), np.int32)

        def look(place: int) -> None:
            headers[place] = read_header(paths[place])
            if decode:
                read_image(paths[place])

        found = _keys(paths, look)
        for label, each in zip(labels, found, strict=True):
            if isinstance(each, Unreadable):
                builder.skip(each)
            else:
                builder.add(label, each)
        builder.build(numeric_order=bool(key)).save(entry)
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
