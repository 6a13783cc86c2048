"""Streams a text file, detects its encoding, and converts line endings to `\\n`."""

import codecs
import re
from collections.abc import Generator
from itertools import filterfalse, islice
from pathlib import Path
from typing import TextIO

from kiln.data.tables.cells import is_damaged
from kiln.data.tables.layout import ROW_LIMIT, too_long
from kiln.errors import InputError
from kiln.utils.encoding import encoding_of

_HEAD_BLOCKS = 256  # 16 MiB, which is more than any sample reads
_PIECE = 1 << 16
# No multi-byte character ends below 0x30, and UTF-32 characters end at a multiple of four.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:....)*...[\x00-\x2f]|.+(?=[\xc0-\xff])")
_CONTROL = re.compile("[\x01-\x08\x0e-\x1a]")
_MARK_DAMAGE = "kiln-mark-damage"

# Like surrogateescape, which however fails on UTF-16. The row that holds the mark is skipped.
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udfff", error.end))


class TextFile:
    def __init__(self, path: Path, name: str, given: str | None) -> None:
        self.name = name
        self._path = path
        self.encoding = self._encoding_of_sample(given, 1 if given else _HEAD_BLOCKS)
        if given:
            self._require_fit(given)
        head = self.head()
        if head.count("\0") > len(head) / 4 or len(_CONTROL.findall(head)) > len(head) / 16:
            fix = "if it is UTF-16 with no byte-order mark, pass --encoding utf-16-le."
            raise InputError(f"{name} is not text: it is full of control characters.", fix)

    def settle_encoding(self) -> None:
        """Call before reading to the end: a head of pure ASCII says nothing about the rest."""
        if self.encoding == "ascii" and self._path.stat().st_size > _HEAD_BLOCKS * _PIECE:
            self.encoding = self._encoding_of_sample(None, None)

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

    def _encoding_of_sample(self, given: str | None, blocks: int | None) -> str:
        """Detects the encoding from the first non-ASCII block among the first `blocks` blocks."""
        with self._path.open("rb") as file:
            sample = next(filterfalse(bytes.isascii, islice(iter(lambda: file.read(_PIECE), b""), blocks)), None)
        if sample is None:
            return given or "ascii"
        text = sample.decode(errors="replace")
        if not given and 5 * text.count("\ufffd") < len(text) - len(text.encode("ascii", "ignore")):
            return "utf_8"  # the detector would reject UTF-8 over one damaged row
        whole = _WHOLE_CHARACTERS.match(sample) if len(sample) == _PIECE else None
        if encoding := encoding_of(whole[0] if whole else sample, given):
            return encoding
        fix = "set it, such as --encoding gb18030, cp950 (Big5) or cp1252; or save the file as UTF-8."
        raise InputError(f"cannot detect the encoding of {self.name}.", fix)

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
