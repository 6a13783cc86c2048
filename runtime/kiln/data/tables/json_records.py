"""Streams the objects of a JSON Lines file, or of a JSON array."""

import json
import re
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from itertools import count, islice

from kiln.data.loading.source import Unreadable
from kiln.data.tables.grid import SAMPLE_ROWS, Record, take_lists, take_sample
from kiln.data.tables.layout import ROW_LIMIT, too_long
from kiln.data.tables.text_file import TextFile
from kiln.errors import InputError

_MAX_KEYS = 1_000
_ARRAY = re.compile(r"\s*\[")
_BY_COLUMN = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)
_LONGEST_ITEM = 6 * ROW_LIMIT
"""An escaped character takes six."""

Found = tuple[int, dict[str, object] | str]
"""The number of a line or an item, and its object or the reason that it is none."""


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
