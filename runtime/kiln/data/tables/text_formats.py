"""Reads CSV, TSV and other delimited text, JSON Lines and JSON arrays."""

import csv
import json
import re
from collections import Counter, deque
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, count, dropwhile, islice

from kiln.data.sampler import Unreadable
from kiln.data.tables.cells import fold, is_known, is_scalar
from kiln.data.tables.layout import (
    ROW_LIMIT,
    SAMPLE_CHARACTERS,
    SAMPLE_ROWS,
    Layout,
    Record,
    take_lists,
    take_sample,
    too_long,
)
from kiln.data.tables.text_file import TextFile
from kiln.errors import InputError

Line = tuple[int, str]

_SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}
# Texts are full of commas, and `good;1,0` splits as evenly at its comma as at its semicolon.
_HEAD_START = {"\t": 0.2, ";": 0.1}
_ONE_COLUMN = "\x1f"
_EXCEL_HINT = re.compile(r'"?sep=([^"\w\n])"?[,;\t]*\n', re.IGNORECASE)

_MAX_KEYS = 1_000
_ARRAY = re.compile(r"\s*\[")
_BY_COLUMN = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)
_LONGEST_ITEM = 6 * ROW_LIMIT
"""An escaped character takes six."""

Found = tuple[int, dict[str, object] | str]
"""The number of a line or an item, and its object or the reason that it is none."""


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
    return is_known(cell) or fold(cell) in layout.column_names() | layout.usual_names()


class LateKeys(dict[str, object]):
    """One more cell, at the end of a record that has keys which the first rows lack."""


class JsonRecords:
    splits_text = False

    def __init__(self, file: TextFile) -> None:
        self.name = file.name
        self._file = file
        self._is_array = bool(_ARRAY.match(file.head()))
        if self._is_by_column():
            raise InputError(
                f"{self.name} holds its table by column, as pandas' to_json() writes it by default.",
                'write one object per row: df.to_json(PATH, orient="records", lines=True).',
            )
        self._keys: dict[str, None] = {}
        self._valid = self._broken = 0
        with closing(self._discovering_keys()) as records:
            self.sample = take_sample(records)
        if self._broken > self._valid:
            raise InputError(
                f"most {'items' if self._is_array else 'lines'} of {self.name} are not JSON objects.",
                'write an array of objects, or one object per line, such as {"text": "…", "label": "…"}.',
            )
        self.keys: list[str] | None = list(self._keys)
        with closing(self._records()) as records:
            self.lists = take_lists(records)

    @property
    def facts(self) -> dict[str, str]:
        return {"format": "JSON array" if self._is_array else "JSON Lines", "encoding": self._file.encoding}

    def records(self, wanted: Collection[int]) -> Generator[Record | Unreadable]:
        self._file.settle_encoding()
        return self._records()

    def _is_by_column(self) -> bool:
        """A row of JSON Lines may begin in the same way, but has other values than objects."""
        if not _BY_COLUMN.match(self._file.head()):
            return False
        try:
            with closing(self._file.lines()) as lines:
                first = next(filter(None, (_parse(line) for _, line in lines if line.strip())))
        except InputError:  # the whole table is one line, longer than a row may be
            return True
        return isinstance(first, str) or all(isinstance(cell, dict) for cell in first.values())

    def _records(self) -> Generator[Record | Unreadable]:
        for number, found in self._objects():
            if isinstance(found, str):
                yield Unreadable(f"{self.name}:{number}", found)
            elif found.keys() <= self._keys.keys():
                yield number, list(map(found.get, self._keys))
            elif self._keys.keys().isdisjoint(found):
                yield Unreadable(f"{self.name}:{number}", "it has none of the keys of the first rows")
            else:
                late = LateKeys({key: cell for key, cell in found.items() if key not in self._keys})
                yield number, [*map(found.get, self._keys), late]

    def _discovering_keys(self) -> Generator[Record]:
        for number, found in islice(self._objects(), 10 * SAMPLE_ROWS):
            if isinstance(found, str):
                self._broken += 1
            elif found:
                self._valid += 1
                self._keys.update(dict.fromkeys(islice(found, _MAX_KEYS - len(self._keys))))
                yield number, list(map(found.get, self._keys))

    def _objects(self) -> Iterator[Found]:
        if self._is_array:
            return ((number, _as_object(item)) for number, item in enumerate(_ArrayItems(self._file), 1))
        return ((number, _parse(line)) for number, line in self._file.lines() if line.strip())


class _ArrayItems:
    """Holds little more than one item in memory."""

    def __init__(self, file: TextFile) -> None:
        self._name, self._pieces = file.name, file.pieces()
        self._text, self._at, self._number = "", 0, 0

    def __iter__(self) -> Iterator[object]:
        self._take("[")
        for self._number in count(1):
            if self._peek() == "]":  # also after a last comma, as people type it
                break
            yield self._item()
            if self._peek() != "]":
                self._take(",")
        self._take("]")
        if self._peek():
            raise self._invalid("there is more after the array's end")

    def _item(self) -> object:
        while True:
            try:
                item, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is nested too deeply")
                if len(self._text) - self._at > _LONGEST_ITEM:
                    is_cut_off = reason.startswith("Unterminated") or len(self._text) - getattr(error, "pos", 0) < 10
                    raise (too_long(f"{self._name}:{self._number}") if is_cut_off else self._invalid(reason)) from None
                if not self._read_more():
                    raise self._invalid(reason) from None
            else:
                if isinstance(item, dict) or len(self._text) - end > 2 or not self._read_more():  # 1.5 may be cut at 1
                    self._at = end
                    return item

    def _peek(self) -> str:
        while (space := _SPACE.match(self._text, self._at)) and space.end() == len(self._text):
            self._at = space.end()
            if not self._read_more():
                return ""
        self._at = space.end() if space else self._at
        return self._text[self._at]

    def _take(self, mark: str) -> None:
        if (found := self._peek()) != mark:
            raise self._invalid(f"expected {mark!r}, and found {repr(found) if found else 'the end of the file'}")
        self._at += 1

    def _read_more(self) -> bool:
        """As much again as is held, so that a long item is not parsed over and over."""
        rest = self._text[self._at :]
        if more := "".join(islice(self._pieces, 1 + len(rest) // 2**16)):
            self._text, self._at = rest + more, 0
        return bool(more)

    def _invalid(self, reason: str) -> InputError:
        cause = f"{self._name} is not a valid JSON array, at item {self._number:,}: {reason.removesuffix(' at')}."
        return InputError(cause, "correct it there, or copy the file again if it is cut off.")


def _parse(line: str) -> dict[str, object] | str:
    try:
        return _as_object(_DECODER.decode(line))
    except (ValueError, RecursionError):
        return "it is not valid JSON"


def _as_object(found: object) -> dict[str, object] | str:
    return found if isinstance(found, dict) else "it is not a JSON object"
