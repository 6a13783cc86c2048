"""Splits lines into cells, without letting a stray quote swallow the rows after it."""

import csv
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import chain

from kiln.data.tables.cells import is_scalar
from kiln.data.tables.layout import ROW_LIMIT, too_long

Line = tuple[int, str]


class Splitter:
    """`quoted` is whether the writer quoted cells; None if that is not known. `width` is the usual number of cells."""

    def __init__(self, name: str, separator: str, quoted: bool | None = None, width: int | None = None) -> None:
        self._name = name
        self._separator = separator
        self._quoted = quoted
        self._width = width
        self._dialect = csv.reader([], delimiter=separator, strict=True, skipinitialspace=separator != "\t").dialect
        csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_LIMIT))

    def split(self, lines: Iterable[Line]) -> Generator[tuple[int, list[str]]]:
        source = iter(lines)
        put_back: deque[Line] = deque()
        while line := put_back.popleft() if put_back else next(source, None):
            number, text = line
            cells = None
            if '"' in text and self._quoted is not False:
                cells = self._unquote(line, source, put_back)
            yield number, text.split(self._separator) if cells is None else cells

    def _unquote(self, first: Line, source: Iterator[Line], put_back: deque[Line]) -> list[str] | None:
        """None if the line's quotes are part of its text."""
        taken: list[Line] = []

        def further_lines() -> Iterator[str]:
            size = len(first[1])
            while line := put_back.popleft() if put_back else next(source, None):
                taken.append(line)
                size += len(line[1])
                if size > ROW_LIMIT + 1:
                    if sum(self._are_rows(first[1], text) for _, text in taken) < len(taken) / 4:
                        raise too_long(f"{self._name}:{first[0]}")
                    return
                yield line[1].replace("\0", "")

        try:
            cells = next(csv.reader(chain([first[1].replace("\0", "")], further_lines()), self._dialect))
        except csv.Error:
            cells = None
        if cells is not None and not (taken and self._swallowed_rows(cells, first[1], taken[-1][1])):
            return cells
        put_back.extendleft(reversed(taken))
        return None

    def _swallowed_rows(self, cells: list[str], first: str, last: str) -> bool:
        """Whether the cell spans several real rows: one opens a quote, and a later one happens to end in one."""
        if not self._are_rows(first, last):
            return False
        if len(cells) != first.count(self._separator) + 1:
            return self._width is not None
        return self._separator == "\t" and not self._quoted

    def _are_rows(self, *lines: str) -> bool:
        """Whether each is a whole row as it stands, with its numbers in the same columns."""
        rows = [[cell.strip() for cell in line.split(self._separator)] for line in lines]
        shapes = {(bool(cells[0]), *map(is_scalar, cells)) for cells in rows}
        return len(shapes) == 1 and len(rows[0]) > 1 and self._width in (None, len(rows[0]))


def tabs_are_quoted(name: str, lines: list[Line], width: int) -> bool | None:
    """Excel and pandas quote the cells of a TSV file; most scripts do not."""
    needed, idle, stray = _count_quotes(Splitter(name, "\t", None, width), lines)
    if not needed:
        return False if stray and stray >= idle else None
    # Quotes that seemed stray may only enclose both a tab and a line break.
    _, _, stray = _count_quotes(Splitter(name, "\t", True, width), lines)
    return None if stray else True


def _count_quotes(splitter: Splitter, lines: list[Line]) -> tuple[int, int, int]:
    """Counts the rows whose quotes are needed, those where they are optional, and those where they are text."""
    texts = dict(lines)
    needed = idle = stray = 0
    for number, cells in splitter.split(lines):
        line = texts[number]
        if '"' not in line:
            continue
        if "\t".join(cells).rstrip("\n") == line.rstrip("\n"):
            stray += 1
        elif any(mark in cell for cell in cells for mark in '"\n\t'):
            needed += 1
        else:
            idle += 1
    return needed, idle, stray
