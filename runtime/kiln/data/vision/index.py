"""Indexes labeled images: one folder of them per class, or a table of them. Imports no torch."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from kiln.data.cache import cache_folder, cached, key_of
from kiln.data.discovery import DataPaths
from kiln.data.folders import SUFFIXES, check_links, entries_of, list_classes
from kiln.data.index import DatasetIndex, IndexBuilder, key_of_bytes
from kiln.data.indexing import IndexedData, layout_of
from kiln.data.loading.source import Unreadable
from kiln.data.tables import Layout, Row, Table
from kiln.data.tables.table import sample_mask
from kiln.data.vision.bit_depth import bits_in_use, check_bit_depth
from kiln.data.vision.decoding import Bits, read_header, read_image, unreadable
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
