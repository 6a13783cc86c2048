"""Decodes a text file, and reads plain text: as passages for a language model, or whole as one sample."""

import codecs
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, TextIO

from kiln.data.sampler import Unreadable
from kiln.data.tables.cells import as_label, as_text, fault_of, is_damaged
from kiln.data.tables.layout import ROW_LIMIT, Layout, Row, too_long
from kiln.errors import InputError
from kiln.files import UNICODE, marked_encoding

_HEAD_BLOCKS = 256  # 16 MiB, which is more than any sample reads
_PIECE = 1 << 16
_WHOLE_CHARACTERS = re.compile(rb"(?s).*[\0-\x2f]|.*")  # no multi-byte character has a byte below 0x30
SAMPLE_BYTES = 1 << 14
_SAMPLE = re.compile(rb"(?s).{,%d}[^\0-\x2f]*" % SAMPLE_BYTES)
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_LEAST_BYTES = 200
_MOST_CHAOS = 0.2
"""The library's own limit. Given to it, it would reject a text for its first few characters."""
_SURELY_UTF8 = 8
"""Fewer characters of another encoding can be valid UTF-8 by chance."""
_CONTROL = re.compile("[\x01-\x08\x0e-\x1a]")
_MARK_DAMAGE = "kiln-mark-damage"

_PASSAGE = 1_000
_LONGEST_PASSAGE = 20_000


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


def is_utf8(content: bytes, least: int = 1) -> bool:
    """Whether it has `least` characters beyond ASCII in UTF-8. A few damaged bytes cost only their rows."""
    text = content.decode(errors="replace")
    wide = len(text) - len(text.encode("ascii", "ignore"))
    return wide >= least and 5 * text.count("\ufffd") < wide


def detect_encoding(content: bytes, name: str, usual: Sequence[str] = ()) -> str:
    """For text that is not Unicode. If it is known to be in one of the `usual` encodings, the best of them will do."""
    from charset_normalizer import from_bytes

    if len(usual := [each for each in usual if each not in ("ascii", *UNICODE)]) == 1:
        return usual[0]
    sample = _SAMPLE.findall(b"\n".join(line for line in content.splitlines() if not line.isascii()))[0]
    matches = from_bytes(sample, 1, len(sample), 100, usual, _UNMARKED, preemptive_behaviour=False)
    fits = [match for match in matches if usual or match.chaos < _MOST_CHAOS]
    if fits and (usual or _is_sure(fits, sample)):
        return fits[0].encoding
    guesses = [f"{match.encoding} gives {_excerpt(str(match))!r}" for match in (fits or list(matches))[:3]]
    raise InputError(
        f"cannot tell the encoding of {name}" + (f": {'; '.join(guesses)}." if guesses else "."),
        "name it with --encoding, such as gb18030 (GBK), cp950 (Big5), cp1252 (Western) or cp1250; or use UTF-8.",
    )


def _is_sure(fits: list[Any], sample: bytes) -> bool:
    """Never of a code page with one byte a character, since any text fits it. Coherence means a known language."""
    return bool(fits[0].multi_byte_usage and (fits[0].coherence or (len(fits) == 1 and len(sample) >= _LEAST_BYTES)))


def _excerpt(text: str) -> str:
    first = next((at for at, character in enumerate(text) if not character.isascii()), 0)
    return text[max(0, first - 10) : first + 30]


class PlainText:
    label_columns: tuple[str, ...] = ()

    def __init__(self, file: TextFile) -> None:
        self._file = file

    def describe(self) -> dict[str, str]:
        return {"format": "plain text", "encoding": self._file.encoding}

    def rows(self) -> Iterator[Row | Unreadable]:
        self._file.settle_encoding()
        held: Row | None = None  # until it is known whether it is the last
        line = 1
        for passage in _passages(self._file.pieces()):
            place = f"{self._file.name}:{line}"
            line += passage.count("\n")
            if is_damaged(passage):
                yield Unreadable(place, f"the passage {fault_of(passage)}")
                continue
            if held:
                yield held
            held = Row(passage, None, place, ends_document=False)
        if held:
            yield held._replace(ends_document=True)


class Document:
    label_columns: tuple[str, ...] = ()

    def __init__(self, file: TextFile, label: str) -> None:
        self._file = file
        self._label = as_label(label.strip())

    def describe(self) -> dict[str, str]:
        return {"format": "class folders of text files", "encoding": self._file.encoding}

    def rows(self) -> Iterator[Row | Unreadable]:
        text = ""
        for piece in self._file.pieces():
            text += piece
            if len(text) > ROW_LIMIT:
                raise too_long(self._file.name)
        text = as_text(text)
        fault = fault_of(text)
        yield Unreadable(self._file.name, f"its text {fault}") if fault else Row(text, self._label, self._file.name)


def open_document(folder: Path, relative: Path, layout: Layout) -> Document:
    usual = layout.usual_encodings or (() if layout.encoding else _shared_encoding(folder, folder.stat().st_mtime_ns))
    return Document(TextFile(folder / relative, str(relative), layout.encoding, usual), label=relative.parts[0])


@lru_cache(maxsize=4)
def _shared_encoding(folder: Path, changed_at: int) -> tuple[str, ...]:
    """One short file says too little about its encoding, so the first of each class are read as one."""
    heads = []
    for each in sorted(folder.iterdir())[:10]:
        for path in filter(Path.is_file, islice(sorted(each.glob("[!.]*.txt")), 50)):
            with path.open("rb") as file:
                head = file.read(SAMPLE_BYTES)
            if not (head.isascii() or marked_encoding(head) or is_utf8(head)):
                heads.append(head if len(head) < SAMPLE_BYTES else head.rpartition(b"\n")[0])
    with suppress(InputError):
        return (detect_encoding(b"\n".join(heads), str(folder)),) if any(heads) else ()
    return ()


def _passages(pieces: Iterator[str]) -> Iterator[str]:
    text = ""
    for piece in pieces:
        text += piece
        start = 0
        while end := _end_of_passage(text, start):
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _end_of_passage(text: str, start: int) -> int | None:
    """None if more text is needed."""
    earliest, latest = start + _PASSAGE - 1, start + _LONGEST_PASSAGE
    if (line_end := text.find("\n", earliest, latest)) >= 0:
        return line_end + 1
    if len(text) <= latest:
        return None
    # The space starts the next passage, since tokenizers attach it to the following word.
    space = text.rfind(" ", earliest, latest)
    return space if space >= 0 else latest
