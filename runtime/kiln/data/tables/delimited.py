"""Reads CSV, TSV and other delimited text, and detects the separator."""

import re
from collections import Counter
from collections.abc import Collection, Generator
from contextlib import closing
from itertools import dropwhile, islice

from kiln.data.tables import names
from kiln.data.tables.grid import SAMPLE_CHARACTERS, SAMPLE_ROWS, Record, take_sample
from kiln.data.tables.layout import Layout
from kiln.data.tables.quoting import Line, Splitter, tabs_are_quoted
from kiln.data.tables.text_file import TextFile

_SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}
# Texts are full of commas, and `good;1,0` splits as evenly at its comma as at its semicolon.
_HEAD_START = {"\t": 0.2, ";": 0.1}
_ONE_COLUMN = "\x1f"
_EXCEL_HINT = re.compile(r'"?sep=([^"\w\n])"?[,;\t]*\n', re.IGNORECASE)


class Delimited:
    keys: list[str] | None = None
    splits_text = True

    def __init__(self, file: TextFile, layout: Layout) -> None:
        self.name = file.name
        self._file = file
        self.lists: dict[int, list[str]] = {}
        hint = _EXCEL_HINT.match(file.head())
        self._skipped_lines = 1 if hint else 0
        head = self._head()
        separator = hint[1] if hint else _choose_separator(self.name, head, layout)
        width, _ = _usual_width(_split(self.name, head, separator))
        quoted = tabs_are_quoted(self.name, head, width) if separator == "\t" else None
        self._splitter = Splitter(self.name, separator, quoted, width)
        shown = "none" if separator == _ONE_COLUMN else _SEPARATORS.get(separator, separator)
        self._separator_name = shown
        with closing(self._records()) as records:
            self.sample = take_sample(records)

    @property
    def facts(self) -> dict[str, str]:
        return {"format": "delimited text", "encoding": self._file.encoding, "separator": self._separator_name}

    def records(self, wanted: Collection[int]) -> Generator[Record]:
        self._file.settle_encoding()
        return self._records()

    def _records(self) -> Generator[Record]:
        return self._splitter.split(islice(self._file.lines(), self._skipped_lines, None))

    def _head(self) -> list[Line]:
        head, characters = [], 0
        for line in islice(self._file.lines(), self._skipped_lines, 5 * SAMPLE_ROWS):
            head.append(line)
            characters += len(line[1])
            if characters > SAMPLE_CHARACTERS:
                break
        return head


def _split(name: str, head: list[Line], separator: str) -> list[list[str]]:
    rows = (cells for _, cells in Splitter(name, separator).split(head) if any(map(str.strip, cells)))
    return list(islice(rows, SAMPLE_ROWS))


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """The most common number of cells, and how many rows have it."""
    return Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)


def _choose_separator(name: str, head: list[Line], layout: Layout) -> str:
    """The separator that gives a header of known names, or else the most rows of equal width."""
    scores = {}
    for separator in _SEPARATORS:
        if not any(separator in text for _, text in head):
            continue
        rows = _split(name, head, separator)
        below_title = list(dropwhile(lambda cells: len(cells) == 1, rows))
        width, count = _usual_width(below_title)
        if not below_title:
            continue
        evenness = count / len(below_title) if width > 1 and count >= len(rows) / 2 else 0
        headed = any(_is_header(cells, layout) for cells in below_title[:3])
        if headed or evenness >= (0.6 if layout.labelled or separator == "\t" else 0.8):
            scores[separator] = (headed, evenness + _HEAD_START.get(separator, 0))
    if not scores:
        return _ONE_COLUMN
    best = max(scores, key=scores.__getitem__)
    lone_name = not layout.labelled and _is_name(head[0][1].strip(), layout) and best not in head[0][1]
    return _ONE_COLUMN if lone_name and best == "," and not scores[best][0] else best


def _is_header(cells: list[str], layout: Layout) -> bool:
    known = sum(_is_name(cell.strip(), layout) for cell in cells)
    return known > 1 or (known == 1 and len(cells) > 1 and all(len(cell.split()) < 2 for cell in cells))


def _is_name(cell: str, layout: Layout) -> bool:
    return names.is_known(cell) or names.fold(cell) in layout.column_names() | layout.usual_names()
