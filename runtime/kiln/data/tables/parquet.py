"""Reads Parquet a batch at a time, and only the columns that are needed."""

import io
import json
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count, repeat
from pathlib import Path
from typing import Any

from kiln.data.tables.grid import Record, take_lists, take_sample
from kiln.errors import InputError

_BATCH_ROWS, _BATCH_IMAGES = 512, 16
EMBEDDED = "embedded image"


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
            self._images = _image_columns(file) if images else []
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
            for batch in file.iter_batches(size, columns=list(read.values()), use_threads=False):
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
        return names, [names[index] for index in _image_columns(file)]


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


def _image_columns(file: Any) -> list[int]:
    """By their first cells, since Datasets stores audio in the same form, and old writers store text as bytes."""
    from pyarrow import types

    found = []
    for index, field in enumerate(file.schema_arrow):
        has_bytes = types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
        if has_bytes or types.is_binary(field.type) or types.is_large_binary(field.type):
            first = next(file.iter_batches(_BATCH_IMAGES, columns=[field.name], use_threads=False), None)
            found += [index] * any(map(_is_image, first.column(0).to_pylist() if first else ()))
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
