"""Reads plain text: passages for a language model, or a whole file as one sample of a class."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from kiln.data.loading.source import Unreadable
from kiln.data.tables.cells import as_label, as_text, fault_of, is_damaged
from kiln.data.tables.layout import ROW_LIMIT, Layout, Row, too_long
from kiln.data.tables.text_file import SAMPLE_BYTES, TextFile, detect_encoding, is_utf8
from kiln.errors import InputError
from kiln.utils.encoding import marked_encoding

_PASSAGE = 1_000
_LONGEST_PASSAGE = 20_000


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
