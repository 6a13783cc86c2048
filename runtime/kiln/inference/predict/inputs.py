"""Resolves the arguments of `kiln predict` to images or texts. Imports no torch."""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from kiln.data import folders, tables
from kiln.data.loading.source import Unreadable
from kiln.data.tables.cells import is_damaged
from kiln.data.tables.text_file import TextFile
from kiln.errors import InputError

_LINES = (".txt", ".md")
_FILE_ENDINGS = (*tables.SUFFIXES, *folders.SUFFIXES)
_CHECK_PATH = "check the path; in a container, mount its folder."
_AS_TEXT = "If it is meant as a text, pass it on standard input, with - in its place."


def list_images(arguments: list[str]) -> list[str | Unreadable]:
    return [found for argument in arguments for found in _images_of(argument)]


def _images_of(argument: str) -> Iterable[str | Unreadable]:
    try:
        if not Path(argument).is_dir():
            return [argument] if os.path.lexists(argument) else [Unreadable(argument, "there is no such file")]
        return list(folders.images_in(argument)) or [Unreadable(argument, "it holds no images")]
    except OSError as error:
        return [Unreadable(error.filename or argument, error.strerror or "it cannot be listed")]


def open_texts(arguments: list[str], layout: tables.Layout) -> Iterator[str | Unreadable]:
    """Validates the arguments at once, before the model is loaded. The files are read lazily."""
    return chain.from_iterable([_texts_of(argument, layout) for argument in arguments])


def _texts_of(argument: str, layout: tables.Layout) -> Iterable[str | Unreadable]:
    if argument == "-":
        return _piped(sys.stdin.fileno(), "standard input", layout.encoding)
    if os.path.lexists(argument):
        try:
            return _texts_in(Path(argument), layout)
        except OSError as error:
            raise InputError(f"cannot read {argument}: {error.strerror}.", _CHECK_PATH) from None
    if _looks_like_file(argument):
        raise InputError(f"there is no file {argument}.", f"{_CHECK_PATH} {_AS_TEXT}")
    if not argument.strip() or is_damaged(argument):
        raise InputError(f"the input {argument!r} is empty, or is not UTF-8.", "pass a text, a file, or -.")
    return [argument]


def _looks_like_file(argument: str) -> bool:
    if "\n" in argument or "://" in argument:
        return False
    if argument.lower().endswith(_FILE_ENDINGS):
        return True
    first, slash, _ = argument.partition("/")
    return bool(slash) and " " not in argument and (first in ("", "~") or os.path.lexists(first))


def _texts_in(path: Path, layout: tables.Layout) -> Iterable[str | Unreadable]:
    if path.is_fifo() or path.is_char_device():  # process substitution: <(command)
        return _piped(path, str(path), layout.encoding)
    if path.name.lower().endswith(_LINES):
        file = TextFile(path, str(path), layout.encoding)
        file.settle_encoding()
        return _samples(file.lines(), str(path))
    if path.is_dir() or not path.name.lower().endswith(tables.SUFFIXES):
        cause = f"{path} is not a text file or a table, and this run's model takes text."
        raise InputError(cause, f"pass one of {' '.join(tables.SUFFIXES)}. {_AS_TEXT}")
    return (row if isinstance(row, Unreadable) else row.text for row in tables.open_table(path, layout).rows())


def _piped(file: Path | int, name: str, encoding: str | None) -> Iterator[str | Unreadable]:
    """A pipe can be read only once, so its encoding is not detected."""
    with open(file, encoding=encoding or "utf-8", errors="surrogateescape", closefd=isinstance(file, Path)) as lines:
        yield from _samples(enumerate(lines, 1), name)


def _samples(lines: Iterable[tuple[int, str]], name: str) -> Iterator[str | Unreadable]:
    for number, line in lines:
        if is_damaged(line):
            yield Unreadable(f"{name}:{number}", "it has bytes that are not valid in this encoding; see --encoding")
        elif text := line.removeprefix("\ufeff").strip():
            yield text
