"""Indexes a dataset that has one folder of images per class. Imports no torch."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kiln.data.cache import cached, key_of
from kiln.data.folders import SUFFIXES, check_links, entries_of, list_classes
from kiln.data.index import DatasetIndex, IndexBuilder, key_of_bytes
from kiln.data.loading.source import Unreadable
from kiln.data.vision.decoding import read_header, read_image, unreadable
from kiln.system.checks.finding import Finding

_VERSION = 3
_END_BYTES = 4096
_FILES_AT_ONCE = 256


@dataclass(frozen=True)
class ImageIndex:
    samples: DatasetIndex
    paths: list[str]
    findings: list[Finding]
    headers: np.ndarray
    """A row from `read_header` for each path."""
    unused: list[str]


def index_images(folder: Path, flag: str, cache: Path, *, decode: bool = False) -> ImageIndex:
    """Reads each file's header, and hashes its first and last bytes. `decode` also finds truncated images."""
    listed, unused = list_classes(folder, flag)
    paths = [path for members in listed.values() for path in members]

    def fill(entry: Path) -> None:
        headers: dict[str, tuple[int, ...]] = {}

        def look(path: str) -> None:
            headers[path] = read_header(path)
            if decode:
                read_image(path)

        found = _keys(paths, look)
        builder = IndexBuilder()
        for name, key in zip((name for name, members in listed.items() for _ in members), found, strict=True):
            if isinstance(key, Unreadable):
                builder.skip(key)
            else:
                builder.add(name, key)
        builder.build().save(entry)
        np.save(entry / "readable.npy", places := np.flatnonzero([isinstance(key, int) for key in found]))
        np.save(entry / "headers.npy", np.array([headers[paths[place]] for place in places], np.int32).reshape(-1, 5))

    entry = cached(cache, key_of(paths, "pictures", _VERSION, decode), fill)
    readable = [paths[place] for place in np.load(entry / "readable.npy")]
    findings = [*_check_layout(folder, listed), *check_links(unused)]
    return ImageIndex(DatasetIndex.load(entry), readable, findings, np.load(entry / "headers.npy"), unused)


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


def _keys(paths: list[str], read: Callable[[str], object]) -> list[int | Unreadable]:
    found = list(_in_parallel(lambda path: _quick_key(path, read), paths))
    seen = Counter(found)
    # Files that are alike at both ends may still differ in the middle.
    return [
        key_of_bytes(Path(path).read_bytes()) if isinstance(key, int) and seen[key] > 1 else key
        for path, key in zip(paths, found, strict=True)
    ]


def _quick_key(path: str, read: Callable[[str], object]) -> int | Unreadable:
    try:
        read(path)
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            ends = file.read(_END_BYTES) + os.pread(file.fileno(), _END_BYTES, max(0, size - _END_BYTES))
    except Exception as error:
        return unreadable(path, error)
    return key_of_bytes(b"%d " % size + ends)


def _in_parallel(look: Callable[[str], int | Unreadable], paths: list[str]) -> Iterator[int | Unreadable]:
    parts = (paths[start : start + _FILES_AT_ONCE] for start in range(0, len(paths), _FILES_AT_ONCE))
    pool = ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0))))
    try:
        for found in pool.map(lambda part: list(map(look, part)), parts):
            yield from found
    finally:
        pool.shutdown(cancel_futures=True)
