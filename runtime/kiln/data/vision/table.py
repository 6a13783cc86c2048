"""Gives each row of a table of images a file: the one that it names, or one with the bytes that it holds."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, takewhile
from operator import eq
from pathlib import Path

from kiln.data.cache import cached, hold, key_of
from kiln.data.folders import images_in, is_image
from kiln.data.loading.source import Unreadable
from kiln.data.tables import Layout, Row, Table
from kiln.data.tables.cells import as_label
from kiln.data.tables.layout import split_named
from kiln.data.tables.listing import METADATA
from kiln.data.tables.parquet import EMBEDDED
from kiln.data.tables.table import MixedTable
from kiln.errors import InputError

_FILES_PER_FOLDER, _ROWS_TRIED = 1000, 20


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
        if not self._has_splits or not (split := _split_in(self.folder.name)):
            return {}
        start, _, end = self.folder.name.lower().partition(split)
        others = [path for path in self.folder.parent.iterdir() if path.is_dir() and path != self.folder]
        alike = [path for path in others if path.name.lower() == f"{start}{_split_in(path.name)}{end}"]
        return {_split_in(path.name)[:3]: ImageFinder(path) for path in alike if any(images_in(str(path)))}

    def for_table(self, table: Table) -> "ImageFinder":
        if not self.siblings:
            return self
        first = [row.text for row in islice(table.rows(), _ROWS_TRIED) if isinstance(row, Row)]
        sibling = self.siblings.get(_split_in(table.files[0].name)[:3])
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
        is_of_split = bool(split) and _split_in(str(Path(path).parent.relative_to(self.folder)))[:3] == split[:3]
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
    found = re.search(r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev)(?![a-z])", name.lower())
    return found[0] if found else ""


def _normalized(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/")


def _stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name
