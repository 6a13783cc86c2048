"""The interface of every table format: numbered records of cells."""

from collections.abc import Collection, Generator, Iterable, Sequence
from itertools import islice
from typing import Protocol

from kiln.data.loading.source import Unreadable
from kiln.data.tables.cells import as_list_text, as_text

SAMPLE_ROWS = 1_000
SAMPLE_CHARACTERS = 2_000_000
_LIST_ROWS = 50

Record = tuple[int, Sequence[object]]
"""The number of a line or row, from 1, and its cells."""
Sample = list[tuple[int, list[str]]]


class Grid(Protocol):
    name: str
    keys: list[str] | None
    """The names of the columns, in a format that keeps them apart from the rows."""
    splits_text: bool
    """Whether a separator inside a text can shift the cells of a row."""
    sample: Sample
    lists: dict[int, list[str]]
    """From `take_lists`."""

    @property
    def facts(self) -> dict[str, str]:
        """The format, and what was detected about it, such as the encoding."""

    def records(self, wanted: Collection[int]) -> Generator[Record | Unreadable]:
        """Cells outside the `wanted` columns may be non-empty placeholders."""


def take_sample(records: Iterable[Record | Unreadable]) -> Sample:
    """The first rows that are not empty, as text."""
    sample: Sample = []
    characters = 0
    for record in records:
        if isinstance(record, Unreadable):
            continue
        cells = [as_text(cell) for cell in record[1]]
        if any(cells) or any(isinstance(cell, list | dict) for cell in record[1]):
            sample.append((record[0], cells))
            characters += sum(map(len, cells))
        if is_full(len(sample), characters):
            break
    return sample


def take_lists(records: Iterable[Record | Unreadable]) -> dict[int, list[str]]:
    """For each column of lists, its first cells. They are kept out of the sample, since they may be long vectors."""
    lists: dict[int, list[str]] = {}
    for record in islice(records, _LIST_ROWS):
        for index, cell in enumerate(() if isinstance(record, Unreadable) else record[1]):
            if text := as_list_text(cell):
                lists.setdefault(index, []).append(text)
        if sum(len(text) for cells in lists.values() for text in cells) > 5 * SAMPLE_CHARACTERS:
            break
    return lists


def is_full(rows: int, characters: int) -> bool:
    return rows >= SAMPLE_ROWS or characters >= SAMPLE_CHARACTERS


def is_whole_file(sample: Sample) -> bool:
    return not is_full(len(sample), sum(len(cell) for _, cells in sample for cell in cells))


def column_of(sample: Sample, index: int) -> list[str]:
    """The column's non-empty cells."""
    return [cells[index] for _, cells in sample if index < len(cells) and cells[index]]
