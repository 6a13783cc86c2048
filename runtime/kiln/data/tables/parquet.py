"""Reads Parquet a batch at a time, and only the columns that are needed."""

from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import count, repeat
from pathlib import Path
from typing import Any

from kiln.data.tables.grid import Record, take_sample
from kiln.errors import InputError

_BATCH_ROWS = 512


class Parquet:
    splits_text = False

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self._path = path
        self.facts = {"format": "Parquet"}
        with self._open() as file:
            schema = file.schema_arrow
        self.keys: list[str] | None = schema.names
        # A nested column may hold images or vectors, and is never a text or a label.
        self._flat = {index: field.name for index, field in enumerate(schema) if not field.type.num_fields}
        self._width = len(schema)
        if not self._flat:
            cause = f"the columns of {name} hold only lists or objects: {', '.join(map(repr, schema.names))}."
            raise InputError(cause, "write one row per sample, with its text as one string.")
        with closing(self.records(self._flat)) as records:
            self.sample = take_sample(records)

    def records(self, wanted: Collection[int]) -> Generator[Record]:
        read = {index: name for index, name in self._flat.items() if index in wanted}
        numbers = count(1)
        with self._open() as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=list(read.values()), use_threads=False):
                columns = [
                    _values(batch.column(read[index])) if index in read else repeat([], batch.num_rows)
                    for index in range(self._width)
                ]
                for cells in zip(*columns, strict=True):
                    yield next(numbers), cells

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            import pyarrow
            import pyarrow.parquet
        except ImportError:
            raise InputError(f"reading {self.name} needs pyarrow.", "pip install pyarrow") from None
        with self._path.open("rb") as stream:
            try:
                # With no buffer, or with pre_buffer, a row group is read whole.
                yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
                cause = f"{self.name} is not a valid Parquet file: {str(error).splitlines()[0].rstrip('.')}."
                raise InputError(cause, "copy or export it again.") from None


def _values(column: Any) -> list[object]:
    from pyarrow import types

    if types.is_temporal(column.type):  # nanoseconds would need pandas
        column = column.cast("string")
    values: list[object] = column.to_pylist()
    if types.is_binary(column.type) or types.is_large_binary(column.type):  # how old writers store text
        return [value.decode(errors="surrogateescape") if isinstance(value, bytes) else None for value in values]
    return values
