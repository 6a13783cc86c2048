"""Streams a text file, detects its encoding, and converts line endings to `\\n`."""

import codecs
import re
from collections.abc import Generator, Sequence
from itertools import filterfalse, islice
from pathlib import Path
from typing import TextIO

from kiln.data.tables.cells import is_damaged
from kiln.data.tables.layout import ROW_LIMIT, too_long
from kiln.errors import InputError
from kiln.utils.encoding import detect_encoding, is_utf8, marked_encoding

_HEAD_BLOCKS = 256  # 16 MiB, which is more than any sample reads
_PIECE = 1 << 16
_WHOLE_CHARACTERS = re.compile(rb"(?s).*[\0-\x2f]|.*")  # no multi-byte character has a byte below 0x30
_SURELY_UTF8 = 8
"""Fewer characters of another encoding can be valid UTF-8 by chance."""
_CONTROL = re.compile("[\x01-\x08\x0e-\x1a]")
_MARK_DAMAGE = "kiln-mark-damage"

# Like surrogateescape, which however fails on UTF-16. The row that holds the mark is skipped.
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udfff", error.end))


class TextFile:
    def __init__(self, path: Path, name: str, given: str | None, usual: Sequence[str] = ()) -> None:
        """`usual` is the layout's `usual_encodings`."""
        self.name = name
        self._path = path
        self._given, self._usual = given, usual
        self.encoding = self._encoding_of_sample(_HEAD_BLOCKS)
        if self.encoding == given:
            self._require_fit(given)
        self._require_text(self.head())

    def settle_encoding(self) -> None:
        """Call before reading to the end: a head of pure ASCII says nothing about the rest."""
        if self.encoding == "ascii" and self._path.stat().st_size > _HEAD_BLOCKS * _PIECE:
            self.encoding = self._encoding_of_sample(None)

    def head(self) -> str:
        with self._open() as file:
            return file.read(_PIECE).removeprefix("\ufeff")

    def pieces(self) -> Generator[str]:
        with self._open() as file:
            yield file.read(_PIECE).removeprefix("\ufeff")
            while piece := file.read(_PIECE):
                yield piece

    def lines(self) -> Generator[tuple[int, str]]:
        with self._open() as file:
            number = 0
            while line := file.readline(ROW_LIMIT + 1):
                number += 1
                if len(line) > ROW_LIMIT and not line.endswith("\n"):
                    raise too_long(f"{self.name}:{number}")
                yield number, line.removeprefix("\ufeff")  # on any line, since files get joined with cat

    def _encoding_of_sample(self, blocks: int | None) -> str:
        """From the first `blocks` blocks. Unicode outranks --encoding, which may be meant for other files."""
        with self._path.open("rb") as file:
            if marked := marked_encoding(sample := file.read(_PIECE)):
                return marked
            if sample.isascii():
                sample = next(filterfalse(bytes.isascii, islice(iter(lambda: file.read(_PIECE), b""), blocks)), b"")
            more = file.read(_PIECE)
        if self._given:
            return "utf_8" if is_utf8(sample, _SURELY_UTF8) and self._given not in self._usual else self._given
        if not sample:
            return "ascii"
        if is_utf8(sample):
            return "utf_8"
        self._require_text(sample.decode("latin-1"))
        return detect_encoding(_WHOLE_CHARACTERS.findall(sample + more)[0] if more else sample, self.name, self._usual)

    def _require_text(self, head: str) -> None:
        if head.count("\0") > len(head) / 4 or len(_CONTROL.findall(head)) > len(head) / 16:
            fix = "if it is UTF-16 with no byte-order mark, pass --encoding utf-16-le."
            raise InputError(f"{self.name} is not text: it is full of control characters.", fix)

    def _open(self) -> TextIO:
        return self._path.open(encoding=self.encoding, errors=_MARK_DAMAGE)

    def _require_fit(self, given: str) -> None:
        try:
            lines = self.head().split("\n")
        except LookupError:
            raise InputError(
                f"--encoding {given} is not a text encoding.", "use one such as utf-8, gb18030, cp950 or cp1252."
            ) from None
        except UnicodeError:  # UTF-16 with no byte-order mark
            lines = []
        if sum(map(is_damaged, lines)) >= len(lines) / 2:
            raise InputError(f"{self.name} is not in {given}.", "correct --encoding, or leave it out.")
