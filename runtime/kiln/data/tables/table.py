"""A file or a folder as one stream of rows."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from kiln.data.loading.source import Unreadable
from kiln.data.spec import Columns
from kiln.data.tables.formats import open_reader
from kiln.data.tables.layout import Layout, NoRowsError, Reader, Row
from kiln.data.tables.listing import are_class_folders, list_files, shards_of
from kiln.data.tables.plain_text import open_document
from kiln.errors import InputError
from kiln.settings.address import DataSource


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
