"""Streams data as rows: delimited text, JSON, Parquet, Excel and plain text. Imports no torch."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from kiln.data.files import files_in
from kiln.data.sampler import Unreadable
from kiln.data.spec import Columns
from kiln.data.tables.binary_formats import Parquet, Workbook
from kiln.data.tables.chat import Conversations
from kiln.data.tables.layout import Grid, Layout, NoRowsError, Reader, Row
from kiln.data.tables.tabular import Tabular
from kiln.data.tables.text_file import PlainText, TextFile, open_document
from kiln.data.tables.text_formats import Delimited, JsonRecords
from kiln.errors import InputError
from kiln.settings.value_types import DataSource

__all__ = ["SUFFIXES", "Layout", "Row", "Table", "open_table"]

_JSON = (".jsonl", ".ndjson", ".json")
PROSE = (".txt", ".md")
SUFFIXES: tuple[str, ...] = (".csv", ".tsv", *_JSON, ".parquet", ".xlsx", *PROSE)

_ZIP = b"PK\x03\x04"
_UNPACK = "unpack it, and pass the extracted file or folder."
_SAVE_AS = "save it as .xlsx with no password, or as CSV UTF-8."
_SPREADSHEETS = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers", ".et")
_SIGNATURES = {
    (_ZIP, b"PK\x05\x06"): ("a zip archive", f"{_UNPACK} If it is a workbook, rename it to .xlsx."),
    (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): ("compressed", _UNPACK),
    (b"7z\xbc\xaf", b"Rar!\x1a"): ("an archive", _UNPACK),
    (b"\xd0\xcf\x11\xe0",): ("an old .xls workbook, or one with a password", _SAVE_AS),
    (b"PAR1\x15",): ("a Parquet file", "rename it to .parquet."),
    (b"version https://git-lfs",): ("a Git LFS pointer, not the data", "fetch the data with git lfs pull."),
    (b"<!DOCTYPE html", b"<!doctype html"): ("a web page", "download the file itself, not the page that shows it."),
}

METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
"""The labels of Datasets' `imagefolder`, which name the images beside them."""
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)([-_.][\w-]+)?\.(txt|md)|dataset_infos?\.json", re.IGNORECASE)


def open_reader(path: Path, name: str, layout: Layout) -> Reader:
    require_supported(path, name)
    suffix = path.suffix.lower()
    if suffix == ".md" and layout.labelled:
        raise InputError(f"{name} is plain text, and has no labels.", "train on it with --objective causal-lm.")
    if suffix in PROSE and not (layout.labelled or layout.images) and layout.text_column is None:
        return PlainText(TextFile(path, name, layout.encoding, layout.usual_encodings))
    grid = _open_grid(path, name, layout)
    return (Conversations if layout.chat else Tabular)(layout.wrap_grid(grid) if layout.wrap_grid else grid, layout)


def require_supported(path: Path, name: str) -> None:
    if not path.is_file():
        raise InputError(
            f"{name} is a pipe, a device or a broken link.", "pass a regular file: it is read more than once."
        )
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise InputError(f"{name} is a {suffix} workbook, which cannot be read.", _SAVE_AS)
    with path.open("rb") as file:
        head = file.read(512)
    if (suffix == ".xlsx" and head.startswith(_ZIP)) or (suffix == ".parquet" and head.startswith(b"PAR1")):
        return
    for signatures, (what, fix) in _SIGNATURES.items():
        if head.startswith(signatures):
            raise InputError(f"{name} is {what}.", fix)
    if head[257:263] in (b"ustar\0", b"ustar ") and 0 in head:
        raise InputError(f"{name} is a tar archive.", _UNPACK)
    if suffix not in SUFFIXES:
        raise InputError(f"{name} has no known file extension.", f"rename it to one of {' '.join(SUFFIXES)}")


def _open_grid(path: Path, name: str, layout: Layout) -> Grid:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return Parquet(path, name, images=layout.images, nested=bool(layout.chat))
    if suffix == ".xlsx":
        return Workbook(path, name, layout)
    file = TextFile(path, name, layout.encoding, layout.usual_encodings)
    is_json = suffix in _JSON or file.head().startswith('{"')
    return JsonRecords(file) if is_json else Delimited(file, layout)


def list_files(
    folder: Path, excluded: Sequence[Path], *, labelled: bool, images: bool
) -> tuple[list[Path], list[Path]]:
    """The files to read, and the unused ones."""
    every = list(map(Path, files_in(str(folder), excluded=excluded)))
    if images and (metadata := [path for path in every if path.name in METADATA]):
        return metadata, []
    found = [path for path in every if not _ABOUT_THE_DATA.fullmatch(path.name)]
    suffixes = set(SUFFIXES) - {".md"} if labelled else set(SUFFIXES)
    files = [path for path in found if path.suffix.lower() in suffixes and not path.is_dir()]
    if not files and (others := [path for path in found if path.suffix.lower() == ".md"]):
        return others, []  # their reader's error suggests --objective causal-lm
    if not files:
        example = f", only others such as {found[0].relative_to(folder)}" if found else ""
        fix = f"unpack or convert the data, so that its files end in one of {' '.join(SUFFIXES)}"
        raise InputError(f"{folder} has no files of text data{example}.", fix)
    return files, sorted(set(every) - set(files))


def shards_of(path: Path) -> list[Path]:
    """The files that a pattern such as train-*.parquet stands for. Empty for any other path."""
    is_pattern = "*" in path.name and "**" not in path.name and not os.path.lexists(path)
    return sorted(path.parent.glob(path.name)) if is_pattern else []


def are_class_folders(folder: Path, files: list[Path]) -> bool:
    nested = [path for path in files if path.parent != folder]
    if not nested or any(path.suffix.lower() != ".txt" for path in files):
        return False
    return not all(map(_has_tabs_on_each_line, nested[:5]))


def _has_tabs_on_each_line(path: Path) -> bool:
    """Detects tab-separated tables, which Excel saves as .txt. Indentation does not count."""
    with path.open("rb") as file:
        lines = file.read(1 << 14).replace(b"\0", b"").splitlines()
    filled = [line.strip() for line in lines if line.strip()]
    return len(filled) > 1 and sum(b"\t" in line for line in filled) > 0.6 * len(filled)


class Table:
    """Each file's format is detected when it is reached, so `rows` may also raise an InputError."""

    def __init__(
        self, folder: Path, files: list[Path], layout: Layout, *, by_class: bool = False, unused: Sequence[Path] = ()
    ) -> None:
        self.files, self.unused = tuple(files), unused
        self._read_as: dict[str, dict[str, None]] = {}
        self.folder = folder
        self.layout = layout
        self._by_class, self._has_usual_order = by_class, layout.has_usual_order
        self._first_path, self._first = self._first_with_rows()
        self.layout = self.like_this(layout)

    def like_this(self, layout: Layout) -> Layout:
        """The layout for another file of the same dataset, which prefers this table's columns."""
        return with_columns(replace(layout, has_usual_order=False), self.columns())

    def columns(self) -> Columns:
        facts = self.describe()
        text, pair = facts.get("text column") or facts.get("image column"), facts.get("pair column")
        return Columns(text=text, pair=pair, labels=self.label_columns, spaced_labels="label separator" in facts)

    def for_objective(self, objective: str) -> "Table":
        layout = replace(self.layout, objective=objective, has_usual_order=self._has_usual_order)
        return Table(self.folder, list(self.files), layout, by_class=self._by_class, unused=self.unused)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return self._first.label_columns

    @property
    def id_column(self) -> str | None:
        return getattr(self._first, "id_column", None)

    @property
    def chat_objective(self) -> str | None:
        return getattr(self._first, "objective", None)

    def describe(self) -> dict[str, str]:
        """What was inferred for the first file."""
        return self._first.describe()

    def all_read_as(self) -> dict[str, list[str]]:
        """The detected properties (format, encoding and so on) of all the files that `rows` has read."""
        return {name: list(values) for name, values in self._read_as.items()}

    def rows(self) -> Iterator[Row | Unreadable]:
        for path in self.files:
            if self._is_outside_classes(path):
                yield Unreadable(path.name, "it is not in a class folder")
                continue
            with _explaining_failures(path), suppress(NoRowsError):
                reader = self._first if path == self._first_path else self._open(path)
                yield from reader.rows()
                for name, value in reader.describe().items():
                    self._read_as.setdefault(name, {})[value] = None

    def _first_with_rows(self) -> tuple[Path, Reader]:
        for path in self.files:
            if not self._is_outside_classes(path):
                with suppress(NoRowsError):
                    return path, self._open(path)
        raise NoRowsError.of(self.files[0].name if len(self.files) == 1 else str(self.folder))

    def _open(self, path: Path) -> Reader:
        relative = path.relative_to(self.folder)
        if self._by_class:
            return open_document(self.folder, relative, self.layout)
        return open_reader(path, str(relative), self.layout)

    def _is_outside_classes(self, path: Path) -> bool:
        return self._by_class and path.parent == self.folder


class MixedTable(Table):
    """The tables of several --data, one after another. Each has its own format and columns."""

    def __init__(self, parts: Sequence[tuple[Table, DataSource]]) -> None:
        self.parts, first = parts, parts[0][0]
        self.files = tuple(file for table, _ in parts for file in table.files)
        self.unused = [path for table, _ in parts for path in table.unused]
        mixture = [(len(table.files), table.layout, source.limit, source.weight) for table, source in parts]
        self._first, self.layout = first._first, replace(first.layout, mixture=repr(mixture))

    def for_objective(self, objective: str) -> Table:
        return MixedTable([(table.for_objective(objective), source) for table, source in self.parts])

    def all_read_as(self) -> dict[str, list[str]]:
        every = [table.all_read_as() for table, _ in self.parts]
        return {
            name: list(dict.fromkeys(value for each in every for value in each.get(name, ())))
            for facts in every
            for name in facts
        }

    def rows(self, read: Callable[[Table], Iterator[Row | Unreadable]] = Table.rows) -> Iterator[Row | Unreadable]:
        for table, source in self.parts:
            rows = read(table)
            if source.limit:
                rows = compress(rows, sample_mask(sum(1 for _ in table.rows()), source.limit))
            for row in rows:
                yield row._replace(weight=source.weight) if isinstance(row, Row) else row


def sample_mask(count: int, limit: int | None) -> np.ndarray:
    """Chooses at random, since a file may be sorted; but the same rows for every seed."""
    return np.random.default_rng(0).permutation(count) < (limit or count)


def with_columns(layout: Layout, columns: Columns) -> Layout:
    """The layout that prefers these columns."""
    return replace(
        layout,
        usual_text=columns.text,
        usual_pair=columns.pair,
        usual_label=columns.labels[0] if len(columns.labels) == 1 else None,
        usual_one_hot=columns.labels if len(columns.labels) > 1 else (),
        pairs=bool(columns.pair),
        spaced_labels=columns.spaced_labels,
    )


def open_table(path: Path, layout: Layout, excluded: Sequence[Path] = ()) -> Table:
    """Reads only a bounded sample of the first file."""
    with _explaining_failures(path):
        if not path.is_dir():
            return Table(path.parent, shards_of(path) or [path], layout)
        files, unused = list_files(path, excluded, labelled=layout.labelled, images=layout.images)
        names_columns = layout.text_column or layout.label_column or layout.images or layout.chat
        by_class = layout.labelled and not names_columns and are_class_folders(path, files)
        return Table(path, files, layout, by_class=by_class, unused=unused)


@contextmanager
def _explaining_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot read {error.filename or path}: {error.strerror}."
        raise InputError(cause, f"check that it exists, and that user {os.getuid()} can read it.") from None
