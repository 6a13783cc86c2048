"""Reads one sheet of an .xlsx workbook."""

import re
import warnings
import zlib
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from kiln.data.tables.grid import Record, take_sample
from kiln.data.tables.layout import ROW_LIMIT, Layout, NoRowsError
from kiln.errors import InputError

# SyntaxError is what both XML parsers raise.
_DAMAGE = (BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, ValueError, TypeError, OSError)
_MAX_CELL_BYTES = 10 * ROW_LIMIT
"""A character takes up to ten bytes in XML."""
_ALWAYS_ALLOWED, _MAX_EXPANSION = 2**25, 100
_HOLDS_CELLS = re.compile(r"(worksheets/[^/]*|sharedStrings)\.xml$", re.IGNORECASE)
_SAVE_AGAIN = "save it again from the spreadsheet, as .xlsx or as CSV UTF-8."
_CELL = re.compile(rb"<(\w+:)?(c|si|row)[ >/]")


class Workbook:
    keys: list[str] | None = None
    splits_text = False

    def __init__(self, path: Path, name: str, layout: Layout) -> None:
        self.name = name
        self._path = path
        self.lists: dict[int, list[str]] = {}
        self._require_bounded_cells()
        with self._open() as book:
            self._title = self._named(book, layout.sheet) if layout.sheet else self._with_data(book, layout.labelled)
            self.sample = take_sample(_records(book[self._title]))
            others = [sheet.title for sheet in book.worksheets if sheet.title != self._title]
        self.facts = {"format": "xlsx", "sheet": self._title} | ({"unused sheets": _listed(others)} if others else {})

    def records(self, wanted: Collection[int]) -> Generator[Record]:
        with self._open() as book:
            yield from _records(book[self._title])

    def _require_bounded_cells(self) -> None:
        """openpyxl keeps several copies of a cell in memory, and a few hundred kB can decompress to gigabytes."""
        with suppress(*_DAMAGE), ZipFile(self._path) as archive:  # openpyxl will report the damage
            for member in archive.infolist():
                if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # zipfile unpacks others without limit
                    raise InputError(f"{self.name} is not compressed as Excel does it.", _SAVE_AGAIN)
                if member.file_size > _MAX_CELL_BYTES and _HOLDS_CELLS.search(member.filename):
                    with archive.open(member) as part:
                        _require_cell_ends(part, self.name)
                if member.file_size > max(_ALWAYS_ALLOWED, _MAX_EXPANSION * member.compress_size):
                    cause = f"{self.name} unpacks to over {_MAX_EXPANSION} times its size, which is the limit."
                    raise InputError(cause, "if you trust it, save it as CSV UTF-8.")

    def _named(self, book: Any, wanted: str) -> str:
        titles: list[str] = [sheet.title for sheet in book.worksheets]
        for title in titles:
            if title.strip().casefold() == wanted.strip().casefold():
                return title
        raise InputError(f"{self.name} has no sheet {wanted!r}.", f"set --sheet to one of {_listed(titles)}.")

    def _with_data(self, book: Any, labelled: bool) -> str:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        tops = {sheet.title: take_sample(islice(_records(sheet), 100)) for sheet in visible}
        filled: list[str] = [title for title, top in tops.items() if top]
        # A sheet of notes has one column, so it cannot hold texts and their labels.
        wide = [title for title in filled if any(sum(map(bool, cells)) > 1 for _, cells in tops[title])]
        titles = wide if labelled and wide else filled
        if not titles:
            raise NoRowsError.of(self.name)
        if len(titles) > 1:
            raise InputError(
                f"{self.name} has several sheets with data: {_listed(titles)}.", "choose one with --sheet."
            )
        return titles[0]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            from openpyxl import load_workbook
        except ImportError:
            raise InputError(f"reading {self.name} needs openpyxl.", "pip install openpyxl") from None
        with self._path.open("rb") as stream:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about styles, which are not read
                    book = load_workbook(stream, read_only=True, data_only=True, keep_links=False)
                yield book
            except _DAMAGE as error:
                cause = f"{self.name} is not a valid .xlsx workbook: {str(error).rstrip('.')}."
                raise InputError(cause, _SAVE_AGAIN) from None


def _require_cell_ends(part: IO[bytes], name: str) -> None:
    since = 0
    while block := part.read(2**20):
        since = 0 if _CELL.search(block) else since + len(block)
        if since > _MAX_CELL_BYTES:
            cause = f"{name} has a cell that is longer than the limit of {ROW_LIMIT:,} characters."
            raise InputError(
                cause, "shorten or remove that cell; a language model reads long documents from .txt files."
            )


def _records(sheet: Any) -> Iterator[Record]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the table short
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        # Excel stores a carriage return as _x000D_.
        yield number, [unescape(cell) if isinstance(cell, str) and "_x00" in cell else cell for cell in cells]


def _listed(titles: list[str]) -> str:
    return ", ".join(map(repr, titles))
