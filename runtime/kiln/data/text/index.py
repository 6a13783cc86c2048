"""Streams a table into a dataset index and a file of token IDs. Imports no torch."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from kiln.data.cache import cached, key_of
from kiln.data.index import DatasetIndex, IndexBuilder, key_of_bytes
from kiln.data.loading.source import Unreadable
from kiln.data.tables import Row, Table
from kiln.utils.phases import phase

_VERSION = 4
_OPENING_CHARACTERS = 20
"""A first message that is shorter is a greeting, which unrelated conversations share."""
_SHOWN_CHARACTERS = 30
_ROWS_AT_ONCE = 1000
_CHARACTERS_AT_ONCE = 2**18
TOKEN = np.dtype("<i4")
TYPE_SHIFT = 28
"""A token's type is in the bits above its ID."""
STARTS, UNTRAINED = 1 << TYPE_SHIFT, 2 << TYPE_SHIFT
"""For a language model, those bits mark the first token of a sequence, and the tokens of a prompt."""
_Item = TypeVar("_Item", bound=Row | Unreadable)


@dataclass(frozen=True)
class Encoder:
    identity: str
    """Changes whenever the tokens would."""
    encode: Callable[[list[Row]], list[list[int]]]


@dataclass(frozen=True)
class TextIndex:
    samples: DatasetIndex
    tokens: Path
    offsets: np.ndarray
    """Where each row's tokens begin, and where the last row's end."""


def count_text(
    table: Table, take: Callable[[list[Row]], None] = lambda rows: None, rows: Iterable[Row | Unreadable] | None = None
) -> DatasetIndex:
    """Indexes the table, or `rows` that come from it. `take` receives all rows, in chunks."""
    builder, not_ascii = IndexBuilder(table.label_columns), None
    with phase("indexing the data", "rows") as indexing:
        for part in in_parts(_counted(rows or table.rows(), builder)):
            not_ascii = not_ascii or next((_beyond_ascii(row.text) for row in part if not row.text.isascii()), None)
            take(part)
            indexing.done += len(part)
    return replace(builder.build(numeric_order=True), read_as=table.all_read_as(), not_ascii=not_ascii)


def index_text(table: Table, encoder: Encoder, cache: Path) -> TextIndex:
    def fill(entry: Path) -> None:
        offsets = array("q", [0])

        def write(rows: list[Row]) -> None:
            for tokens in encoder.encode(rows):
                file.write(np.array(tokens, TOKEN).tobytes())
                offsets.append(offsets[-1] + len(tokens))

        with (entry / "tokens").open("wb") as file:
            count_text(table, write).save(entry)
        np.save(entry / "offsets.npy", np.frombuffer(offsets, np.int64))

    entry = cached(cache, key_of(table.files, "text", _VERSION, table.layout, encoder.identity), fill)
    return TextIndex(DatasetIndex.load(entry), entry / "tokens", np.load(entry / "offsets.npy"))


def _counted(rows: Iterable[Row | Unreadable], builder: IndexBuilder) -> Iterator[Row]:
    for row in rows:
        if isinstance(row, Unreadable):
            builder.skip(row)
        else:
            key = key_of_row(row)
            builder.add(row, key, _prompt_keys(row, key))
            yield row


def key_of_row(row: Row) -> int:
    content = row.text if row.pair is None else f"{row.text}\0{row.pair}"
    return key_of_bytes((row.conversation.as_json if row.conversation else content).encode(errors="replace"))


def _prompt_keys(row: Row, key: int) -> tuple[int, ...]:
    """Of the opening, which all cuts of one conversation share, and of all that comes before the last answer."""
    if not (conversation := row.conversation):
        return () if row.pair is None else (_key_of_texts([row.text]), key)
    prompt = conversation.messages[: conversation.prompt_length] or conversation.prompt().messages
    opening, asked = [], 0
    for message in prompt:
        if message["role"] != "assistant" and asked < _OPENING_CHARACTERS:
            opening.append(message["content"])
            asked += len(message["content"]) if message["role"] == "user" else 0
    return _key_of_texts(opening), _key_of_texts([message["content"] for message in prompt])


def _key_of_texts(texts: list[str]) -> int:
    return key_of_bytes("\0".join(texts).encode(errors="replace"))


def _beyond_ascii(text: str) -> str:
    first = next(place for place, character in enumerate(text) if not character.isascii())
    return text[max(0, first - _SHOWN_CHARACTERS) : first + _SHOWN_CHARACTERS]


def in_parts(rows: Iterable[_Item]) -> Iterator[list[_Item]]:
    part: list[_Item] = []
    characters = 0
    for row in rows:
        part.append(row)
        if isinstance(row, Row):
            characters += len(row.conversation.as_json) if row.conversation else len(row.text) + len(row.pair or "")
        if len(part) == _ROWS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield part
            part, characters = [], 0
    if part:
        yield part
