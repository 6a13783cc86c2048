"""Detects the header row, below any title rows."""

from collections import Counter
from dataclasses import dataclass

from kiln.data.tables import names
from kiln.data.tables.cells import is_scalar
from kiln.data.tables.grid import Grid, Sample, column_of
from kiln.data.tables.layout import Layout
from kiln.errors import InputError

_TOP_ROWS = 10


@dataclass(frozen=True)
class Header:
    number: int
    """The header's row number, or 0 if there is no such row."""
    names: list[str]
    """Empty if there is no header."""


def find_header(grid: Grid, layout: Layout) -> Header:
    if grid.keys is not None:
        return Header(0, grid.keys)
    if layout.header is False:
        return Header(0, [])
    sample = grid.sample
    first = _first_below_title(sample)
    given = layout.column_names()
    top = range(min(_TOP_ROWS, len(sample)))
    known = [_known_names(sample, at, given | layout.usual_names()) for at in top]
    # Away from the top of the table, one known word may be chance: a title, or a text.
    at = next((at for at in top if known[at] > 1 or (known[at] and at == first)), None)
    if at is not None:
        return Header(*sample[at])
    if _is_above_header(sample[first:]):
        return Header(*sample[first + 1])
    if layout.header or given or _reads_as_names(grid.name, sample[first:]):
        return Header(*sample[first])
    return Header(0, [])


def _first_below_title(sample: Sample) -> int:
    filled = [sum(map(bool, cells)) for _, cells in sample]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    for at, (_, cells) in enumerate(sample[:_TOP_ROWS]):
        # pandas leaves the name of its index empty.
        over_index = len(cells) == usual == 2 and not cells[0] and all(map(str.isdecimal, column_of(sample, 0)))
        is_comment = cells[0].startswith("# ") and filled[at] != usual
        if (filled[at] >= max(min(2, usual), usual - 1) or over_index) and not is_comment:
            return at
    return 0


def _known_names(sample: Sample, at: int, given: set[str]) -> int:
    cells = sample[at][1]
    known = [index for index, cell in enumerate(cells) if cell and (names.is_known(cell) or names.fold(cell) in given)]
    if not known:
        return 0
    # A word that recurs in its column is a label, such as `question` or `comment`.
    others = [record for record in sample if record[1] != cells]
    recurring = [index for index in known if cells[index] in column_of(others, index)]
    return len(known) if len(recurring) < len(known) else 0


def _reads_as_names(name: str, sample: Sample) -> bool:
    """Whether a first row with no known column name is a header, from how it differs from the rows below."""
    (number, cells), below = sample[0], sample[1:]
    filled = {index: cell for index, cell in enumerate(cells) if cell}
    if len(filled) > 1 and list(filled.values()) == [str(position) for position in range(len(filled))]:
        return True  # pandas' names for columns that have none
    columns = {index: column_of([record for record in below if record[1] != cells], index) for index in filled}
    if not below or any(is_scalar(cell) or cell in columns[index] for index, cell in filled.items()):
        return False
    over_numbers = any(map(_mostly_numbers, columns.values()))
    over_labels = any(len(column) > 3 and min(Counter(column).values()) > 1 for column in columns.values())
    if not all(map(_could_be_name, cells)):
        if not over_numbers:
            return False
    elif over_numbers or over_labels:
        return True
    elif not any(" " not in cell and _is_shortest(cell, columns[index]) for index, cell in filled.items()):
        return False
    raise InputError(
        f"cannot tell whether {name}:{number} is a header row: {', '.join(repr(cell[:40]) for cell in cells)}.",
        "pass --header on or --header off.",
    )


def _is_above_header(sample: Sample) -> bool:
    """Whether two rows of names stand above a column of numbers, as when the first groups the columns."""
    if len(sample) < 5 or not all(_could_be_name(cell) for _, cells in sample[:2] for cell in cells):
        return False
    return any(name and _all_numbers(column_of(sample[2:], index)) for index, name in enumerate(sample[1][1]))


def _could_be_name(cell: str) -> bool:
    return len(cell) <= 30 and len(cell.split()) <= 3 and not is_scalar(cell)


def _all_numbers(column: list[str]) -> bool:
    return bool(column) and all(map(is_scalar, column))


def _mostly_numbers(column: list[str]) -> bool:
    return sum(map(is_scalar, column)) > 0.8 * len(column)


def _is_shortest(cell: str, column: list[str]) -> bool:
    return all(len(cell) < len(other) for other in column)
