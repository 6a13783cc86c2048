"""Reads Parquet files and .xlsx workbooks, within limits on what they unpack to."""

import io
import json
import re
import warnings
import zlib
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count, islice, repeat
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from kiln.data.tables.layout import ROW_LIMIT, Layout, NoRowsError, Record, take_lists, take_sample
from kiln.errors import InputError

_BATCH_ROWS, _BATCH_IMAGES = 512, 16
_BATCH_BYTES, _BATCH_EXPANSION = 2**25, 50
"""A batch may take this many bytes, or this many times its row group's size on disk if that is more."""
_CHUNK_BYTES, _CHUNK_EXPANSION = 2**27, 1_000
"""Likewise for one column of a row group, which may be a single page and is then unpacked at once."""
EMBEDDED = "embedded image"

# SyntaxError is what both XML parsers raise.
_DAMAGE = (BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, ValueError, TypeError, OSError)
_MAX_CELL_BYTES = 10 * ROW_LIMIT
"""A character takes up to ten bytes in XML."""
_ALWAYS_ALLOWED, _MAX_EXPANSION = 2**25, 100
_HOLDS_CELLS = re.compile(r"(worksheets/[^/]*|sharedStrings)\.xml$", re.IGNORECASE)
_SAVE_AGAIN = "save it again from the spreadsheet, as .xlsx or as CSV UTF-8."
_CELL = re.compile(rb"<(\w+:)?(c|si|row)[ >/]")


class EmbeddedImage(str):
    """Its text is the image's file name, if the table has that."""

    content: bytes | None = None


class Parquet:
    splits_text = False

    def __init__(self, path: Path, name: str, *, images: bool = False, nested: bool = False) -> None:
        """With `images`, columns of images are read too, and classes have the names that Datasets stored.

        With `nested`, so are columns of objects.
        """
        self.name = name
        self._path = path
        self.facts = {"format": "Parquet"}
        with _opened(path, name) as file:
            schema = file.schema_arrow
            self._images = _image_columns(file, name) if images else []
        self.keys: list[str] | None = schema.names
        self._names: list[str] = schema.names
        self._classes = _class_names(schema) if images else {}
        flat = [index for index, field in enumerate(schema) if not field.type.num_fields and index not in self._images]
        lists = [index for index, field in enumerate(schema) if _is_flat_list(field.type)]
        self._readable = set(range(len(schema))) if nested else {*flat, *lists, *self._images}
        if not (flat or self._images or nested):
            cause = f"the columns of {name} hold only lists or objects: {', '.join(map(repr, schema.names))}."
            raise InputError(cause, "write one row per sample, with its text as one string.")
        with closing(self.records(flat)) as records:
            self.sample = take_sample(records)
        with closing(self.records(lists)) as records:
            self.lists = {index: cells for index, cells in take_lists(records).items() if index in lists}

    def records(self, wanted: Collection[int]) -> Generator[Record]:
        read = {index: self._names[index] for index in sorted(self._readable.intersection(wanted))}
        numbers, size = count(1), _BATCH_IMAGES if read.keys() & self._images else _BATCH_ROWS
        with _opened(self._path, self.name) as file:
            for batch in _batches(file, self.name, list(read.values()), size):
                columns = [
                    self._cells(index, batch.column(read[index]))
                    if index in read
                    else repeat(EMBEDDED if index in self._images else {}, batch.num_rows)
                    for index in range(len(self._names))
                ]
                for cells in zip(*columns, strict=True):
                    yield next(numbers), cells

    def _cells(self, index: int, column: Any) -> list[object]:
        if index in self._images:
            return list(map(_as_image, column.to_pylist()))
        classes = self._classes.get(self._names[index])
        return [_named(value, classes) for value in _values(column)] if classes else _values(column)


def columns_of(path: Path) -> tuple[list[str], list[str]]:
    """The names of all columns, and of those that hold images."""
    with _opened(path, path.name) as file:
        names = file.schema_arrow.names
        return names, [names[index] for index in _image_columns(file, path.name)]


@contextmanager
def _opened(path: Path, name: str) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"reading {name} needs pyarrow.", "pip install pyarrow") from None
    with path.open("rb") as stream:
        try:
            # With no buffer, or with pre_buffer, a row group is read whole.
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
            cause = f"{name} is not a valid Parquet file: {str(error).splitlines()[0].rstrip('.')}."
            raise InputError(cause, "copy or export it again.") from None


def _batches(file: Any, name: str, columns: list[str], most_rows: int) -> Iterator[Any]:
    """One stored value can be repeated in every row, so a cell is taken to be as large as its whole column."""
    nested = tuple(f"{column}." for column in columns)
    for at in range(file.num_row_groups):
        group, stored, unpacked = file.metadata.row_group(at), 0, 1
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema in columns or chunk.path_in_schema.startswith(nested):
                limit = max(_CHUNK_BYTES, _CHUNK_EXPANSION * chunk.total_compressed_size)
                if chunk.total_uncompressed_size > limit or chunk.num_values > ROW_LIMIT * group.num_rows:
                    raise InputError(
                        f"the column {chunk.path_in_schema!r} of {name} unpacks to over the limit for its size.",
                        f"remove the rows of over {ROW_LIMIT:,} characters, or write smaller row groups.",
                    )
                stored += chunk.total_compressed_size
                unpacked += chunk.total_uncompressed_size + 8 * max(0, chunk.num_values - group.num_rows)
        rows = min(most_rows, max(1, max(_BATCH_BYTES, _BATCH_EXPANSION * stored) // unpacked))
        yield from file.iter_batches(rows, [at], columns, use_threads=False)


def _image_columns(file: Any, name: str) -> list[int]:
    """By their first cells, since Datasets stores audio in the same form, and old writers store text as bytes."""
    from pyarrow import types

    found = []
    for index, field in enumerate(file.schema_arrow):
        has_bytes = types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
        if has_bytes or types.is_binary(field.type) or types.is_large_binary(field.type):
            first = next(_batches(file, name, [field.name], _BATCH_IMAGES), None)
            if first and any(map(_is_image, first.column(0).to_pylist())):
                found.append(index)
    return found


def _as_image(cell: Any) -> EmbeddedImage | None:
    name, content = (cell.get("path"), cell["bytes"]) if isinstance(cell, dict) else (None, cell)
    image = EmbeddedImage(name or EMBEDDED)
    image.content = content
    return image if name or content else None


def _is_image(cell: Any) -> bool:
    from PIL import Image

    with suppress(Exception):  # Pillow raises many types
        return bool((image := _as_image(cell)) and image.content and Image.open(io.BytesIO(image.content)).format)
    return False


def _class_names(schema: Any) -> dict[str, list[str]]:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        items = {
            name: each[0] if isinstance(each, list) else each.get("feature", each) for name, each in features.items()
        }
        return {name: item["names"] for name, item in items.items() if isinstance(item, dict) and item.get("names")}
    return {}


def _named(value: object, classes: list[str]) -> object:
    """None for -1, which marks a sample with no label."""
    if isinstance(value, list):
        return [_named(item, classes) for item in value]
    return classes[value] if isinstance(value, int) and 0 <= value < len(classes) else None


def _is_flat_list(kind: Any) -> bool:
    return kind.num_fields == 1 and hasattr(kind, "value_type") and not kind.value_type.num_fields


def _values(column: Any) -> list[object]:
    from pyarrow import types

    if types.is_temporal(column.type):  # nanoseconds would need pandas
        column = column.cast("string")
    values: list[object] = column.to_pylist()
    if types.is_binary(column.type) or types.is_large_binary(column.type):  # how old writers store text
        return [value.decode(errors="surrogateescape") if isinstance(value, bytes) else None for value in values]
    return values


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
