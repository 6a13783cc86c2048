"""A file of text, read piece by piece, with its line ends made `\\n`."""

import codecs
from collections.abc import Generator
from pathlib import Path
from typing import TextIO

from kiln.data.tables.cells import is_damaged
from kiln.data.tables.encoding import tell_encoding
from kiln.data.tables.layout import ROW_LIMIT, too_long
from kiln.errors import InputError

_HEAD_BLOCKS = 256  # 16 MiB, which is more than any sample reads
_PIECE = 1 << 16
_MARK_DAMAGE = "kiln-mark-damage"

# Like surrogateescape, which however fails on UTF-16. The row that holds the mark is skipped.
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udfff", error.end))


class TextFile:
    def __init__(self, path: Path, name: str, given: str | None) -> None:
        self.name = name
        self._path = path
        self.encoding = tell_encoding(path, name, given, _HEAD_BLOCKS)
        if given:
            self._require_fit(given)

    def settle_encoding(self) -> None:
        """Call before reading to the end: a head of pure ASCII says nothing about the rest."""
        if self.encoding == "ascii" and self._path.stat().st_size > _HEAD_BLOCKS * _PIECE:
            self.encoding = tell_encoding(self._path, self.name, None, None)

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

    def _open(self) -> TextIO:
        return self._path.open(encoding=self.encoding, errors=_MARK_DAMAGE)

    def _require_fit(self, given: str) -> None:
        try:
            lines = self.head().split("\n")
        except LookupError:
            raise InputError(
                f"--encoding {given} is not an encoding of text.", "give one such as utf-8, gb18030, cp950 or cp1252."
            ) from None
        except UnicodeError:  # UTF-16 with no byte-order mark
            lines = []
        if sum(map(is_damaged, lines)) >= len(lines) / 2:
            raise InputError(f"{self.name} is not in {given}.", "correct --encoding, or leave it out.")
