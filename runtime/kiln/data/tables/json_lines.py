"""Reads JSON Lines: one object per line."""

import json
import re
from collections.abc import Collection, Generator
from contextlib import closing
from itertools import islice

from kiln.data.loading.source import Unreadable
from kiln.data.tables.grid import SAMPLE_ROWS, Record, take_sample
from kiln.data.tables.text_file import TextFile
from kiln.errors import InputError

_MAX_KEYS = 1_000
_ARRAY = re.compile(r"\s*\[")
_decode = json.JSONDecoder(strict=False).decode


class JsonLines:
    splits_text = False

    def __init__(self, file: TextFile) -> None:
        self.name = file.name
        self._file = file
        if _ARRAY.match(file.head()):
            raise InputError(
                f"{self.name} holds a JSON array, not one object per line.",
                f"convert it to JSON Lines: jq -c '.[]' {self.name} > data.jsonl",
            )
        self._keys: dict[str, None] = {}
        self._valid = self._broken = 0
        with closing(self._discovering_keys()) as records:
            self.sample = take_sample(records)
        if self._broken > self._valid:
            raise InputError(
                f"most lines of {self.name} are not JSON objects.",
                'write one object per line, such as {"text": "…", "label": "…"}; jq -c removes indentation.',
            )
        self.keys: list[str] | None = list(self._keys)

    @property
    def facts(self) -> dict[str, str]:
        return {"format": "JSON Lines", "encoding": self._file.encoding}

    def records(self, wanted: Collection[int]) -> Generator[Record | Unreadable]:
        self._file.settle_encoding()
        for number, line in self._file.lines():
            found = _parse(line)
            if isinstance(found, str):
                yield Unreadable(f"{self.name}:{number}", found)
            elif found and self._keys.keys().isdisjoint(found):
                yield Unreadable(f"{self.name}:{number}", "it has none of the keys of the first rows")
            else:
                yield number, list(map(found.get, self._keys))

    def _discovering_keys(self) -> Generator[Record]:
        for number, line in islice(self._file.lines(), 10 * SAMPLE_ROWS):
            found = _parse(line)
            if isinstance(found, str):
                self._broken += 1
            elif found:
                self._valid += 1
                self._keys.update(dict.fromkeys(islice(found, _MAX_KEYS - len(self._keys))))
                yield number, list(map(found.get, self._keys))


def _parse(line: str) -> dict[str, object] | str:
    """The parsed object, or the reason that the line is not one."""
    try:
        found = _decode(line)
    except (ValueError, RecursionError):
        return "it is not valid JSON" if line.strip() else {}
    return found if isinstance(found, dict) else "it is not a JSON object"
