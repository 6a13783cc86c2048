"""Resolves the arguments of `kiln predict` to images or texts. Imports no torch."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from kiln.data import folders, tables
from kiln.data.archives import is_archive, unpacked
from kiln.data.cache import cache_folder
from kiln.data.loading.source import Unreadable
from kiln.data.tables import Row
from kiln.data.tables.cells import is_damaged
from kiln.data.tables.chat.columns import NoConversationsError
from kiln.data.tables.text_file import TextFile
from kiln.data.vision.table import ImageFinder, for_images, list_table
from kiln.errors import InputError

_LINES = (".txt", ".md")
_FILE_ENDINGS = (*tables.SUFFIXES, *folders.SUFFIXES)
_CHECK_PATH = "check the path; in a container, mount its folder."
_AS_TEXT = "If it is meant as a text, pass it on standard input, with - in its place."

Rows = Iterable[Row | Unreadable]


@dataclass(frozen=True)
class Inputs:
    rows: Rows
    """An image's row has its path as the text."""
    id_column: str | None = None
    is_one_text: bool = False
    """Whether it is a single text from the command line."""
    is_piped: bool = False
    """Whether the next row may be long in coming."""
    has_pairs: bool = False
    """Whether a row may have a second text."""

    @classmethod
    def joined(cls, parts: list["Inputs"]) -> "Inputs":
        id_column = next((part.id_column for part in parts if part.id_column), None)
        is_one_text = len(parts) == 1 and parts[0].is_one_text
        return cls(
            chain.from_iterable(part.rows for part in parts),
            id_column,
            is_one_text,
            any(part.is_piped for part in parts),
            any(part.has_pairs for part in parts),
        )


def open_images(arguments: list[str], layout: tables.Layout, images: Path | None) -> Inputs:
    finder = ImageFinder(_unpacked(images, layout)) if images else None
    return Inputs.joined([_images_of(argument, layout, finder) for argument in arguments])


def _unpacked(path: Path, layout: tables.Layout) -> Path:
    return unpacked(path, cache_folder(None), layout.encoding) if is_archive(path) else path


def _images_of(argument: str, layout: tables.Layout, finder: ImageFinder | None) -> Inputs:
    try:
        if (path := _unpacked(Path(argument), layout)).is_dir():
            found = [
                Row(image, None, image)
                for image in folders.images_in(str(path) if path != Path(argument) else argument)
            ]
            return Inputs(found or [Unreadable(argument, "it holds no images")])
        if path.suffix.lower() in tables.SUFFIXES and path.is_file():
            return _in_table(path, layout, finder)
        exists = os.path.lexists(argument)
        return Inputs([Row(argument, None, argument) if exists else Unreadable(argument, "there is no such file")])
    except OSError as error:
        return Inputs([Unreadable(error.filename or argument, error.strerror or "it cannot be listed")])


def _in_table(path: Path, layout: tables.Layout, finder: ImageFinder | None) -> Inputs:
    if not finder and path.suffix.lower() != ".parquet":
        raise InputError(f"{path} is a table, and the model takes images.", "add their folder as --images.")
    table = tables.open_table(path, for_images(layout, [finder] if finder else []))
    if not table.id_column and finder:  # the image's name identifies the row
        table = tables.open_table(path, replace(table.layout, id_column=table.describe()["image column"]))
    return Inputs(list_table(table, [finder] if finder else [], cache_folder(None))[0], table.id_column)


def open_texts(arguments: list[str], layout: tables.Layout) -> Inputs:
    """Validates the arguments at once, before the model is loaded. The files are read lazily."""
    return Inputs.joined([_texts_of(argument, layout) for argument in arguments])


def _texts_of(argument: str, layout: tables.Layout) -> Inputs:
    if argument == "-":
        return Inputs(
            _piped(sys.stdin.fileno(), "standard input", layout), is_piped=True, has_pairs=layout.pairs is not False
        )
    if os.path.lexists(argument):
        try:
            return _texts_in(_unpacked(Path(argument), layout), layout)
        except OSError as error:
            raise InputError(f"cannot read {argument}: {error.strerror}.", _CHECK_PATH) from None
    if _looks_like_file(argument):
        raise InputError(f"there is no file {argument}.", f"{_CHECK_PATH} {_AS_TEXT}")
    if not argument.strip() or is_damaged(argument):
        raise InputError(f"the input {argument!r} is empty, or is not UTF-8.", "pass a text, a file, or -.")
    if isinstance(row := _row(argument, "the input", layout), Unreadable):
        raise InputError(
            f"the model takes two texts, and {argument[:80]!r} is one.",
            "put a tab between them, as in $'one\\tother'; or pass a table.",
        )
    return Inputs([row], is_one_text=True, has_pairs=row.pair is not None)


def _looks_like_file(argument: str) -> bool:
    if "\n" in argument or "://" in argument:
        return False
    if argument.lower().endswith(_FILE_ENDINGS):
        return True
    first, slash, _ = argument.partition("/")
    return bool(slash) and " " not in argument and (first in ("", "~") or os.path.lexists(first))


def _texts_in(path: Path, layout: tables.Layout) -> Inputs:
    if path.is_fifo() or path.is_char_device():  # process substitution: <(command)
        return Inputs(_piped(path, str(path), layout), is_piped=True, has_pairs=layout.pairs is not False)
    if path.name.lower().endswith(_LINES):
        file = TextFile(path, str(path), layout.encoding)
        file.settle_encoding()
        return Inputs(_samples(file.lines(), str(path), layout), has_pairs=layout.pairs is not False)
    if path.is_dir() or not path.name.lower().endswith(tables.SUFFIXES):
        cause = f"{path} is not a text file or a table, and the model takes text."
        raise InputError(cause, f"pass one of {' '.join(tables.SUFFIXES)}. {_AS_TEXT}")
    try:
        table = tables.open_table(path, layout)
    except NoConversationsError:
        table = tables.open_table(path, replace(layout, chat=None))
    return Inputs(table.rows(), table.id_column, has_pairs="pair column" in table.describe())


def _piped(file: Path | int, name: str, layout: tables.Layout) -> Iterator[Row | Unreadable]:
    """A pipe can be read only once, so its encoding is not detected."""
    encoding = layout.encoding or "utf-8"
    with open(file, encoding=encoding, errors="surrogateescape", closefd=isinstance(file, Path)) as lines:
        yield from _samples(enumerate(lines, 1), name, layout)


def _samples(lines: Iterable[tuple[int, str]], name: str, layout: tables.Layout) -> Iterator[Row | Unreadable]:
    for number, line in lines:
        if is_damaged(line):
            yield Unreadable(f"{name}:{number}", "it has bytes that are not valid in this encoding; see --encoding")
        elif text := line.removeprefix("\ufeff").strip():
            yield _row(text, f"{name}:{number}", layout)


def _row(text: str, place: str, layout: tables.Layout) -> Row | Unreadable:
    if layout.pairs is False or (layout.pairs is None and text.count("\t") != 1):  # None: the model does not say
        return Row(text, None, place)
    if text.count("\t") != 1:
        return Unreadable(place, "the model takes two texts, with one tab between them")
    first, second = text.split("\t")
    return Row(first, None, place, pair=second)
