"""Streams texts or conversations into a dataset index and a file of token IDs. Imports torch only for workers."""

import math
import multiprocessing
import os
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import TypeVar

import numpy as np

from kiln.console import phase
from kiln.data.files import cached, key_of
from kiln.data.index import DatasetIndex, IndexBuilder, key_of_bytes
from kiln.data.sampler import Unreadable
from kiln.data.splits import Split
from kiln.data.tables import Row, Table
from kiln.data.tables.conversation import Conversation, Malformed
from kiln.signals import stop_signals_held
from kiln.system.machine import usable_cpus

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

_CHAT_VERSION = 4
_ROUNDED_TO = 64
_PARTS_PER_WORKER = 3
"""Fewer would not pay for starting it."""
_MAX_WORKERS = 32
"""One process reads the rows, and cannot feed more."""

Tokens = tuple[np.ndarray, np.ndarray]
"""A sequence's token IDs, and whether each is trained on."""
_Encoded = tuple[bytes, list[int]] | Malformed
"""A row's part of the token file and its sizes, or why it is skipped."""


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


@dataclass(frozen=True)
class Counted:
    """An index with no tokens."""

    samples: DatasetIndex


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


@dataclass(frozen=True)
class ChatEncoder:
    identity: str
    """Changes whenever the tokens would."""
    encode: Callable[[list[Conversation]], list[list[Tokens] | Malformed]]
    """For each conversation, one sequence, or the chosen and the rejected one."""
    drops_reasoning: Callable[[Conversation], bool]


@dataclass(frozen=True)
class ChatIndex(TextIndex):
    lengths: np.ndarray
    """Of each row's sequences, in two columns. Only a preference has a second."""
    prompt_lengths: np.ndarray
    """The tokens before the first trained one; of a preference, at least those that both sequences share."""
    trained: np.ndarray
    """How many tokens of each row are trained on."""
    loses_reasoning: np.ndarray
    """Whether the chat template leaves out reasoning that the row has."""

    def with_answers(self, part: Split, max_length: int) -> Split:
        """Without the rows whose prompt alone fills `max_length`."""
        kept = self.prompt_lengths[part.rows] < max_length
        return replace(part, rows=part.rows[kept], labels=part.labels[kept], keys=part.keys[kept])


def index_conversations(table: Table, encoder: ChatEncoder, cache: Path) -> ChatIndex:
    def fill(entry: Path) -> None:
        sizes = array("i")
        parts, to_encode = tee(in_parts(table.rows()))
        batches = (
            [row.conversation for row in part if isinstance(row, Row) and row.conversation] for part in to_encode
        )

        def written(results: Iterator[_Encoded]) -> Iterator[Row | Unreadable]:
            for row in chain.from_iterable(parts):
                if not isinstance(row, Row) or not row.conversation:
                    yield row
                elif isinstance(result := next(results), Malformed):
                    yield Unreadable(row.place, str(result))
                else:
                    file.write(result[0])
                    sizes.extend(result[1])
                    yield row

        with (entry / "tokens").open("wb") as file, closing(_on_all_cores(partial(_encoded, encoder), batches)) as done:
            count_text(table, rows=written(chain.from_iterable(done))).save(entry)
        np.save(entry / "sizes.npy", np.frombuffer(sizes, np.int32).reshape(-1, 5))

    entry = cached(cache, key_of(table.files, "chat", _CHAT_VERSION, table.layout, encoder.identity), fill)
    sizes = np.load(entry / "sizes.npy")
    offsets = np.concatenate([[0], np.cumsum(sizes[:, :2].sum(1), dtype=np.int64)])
    return ChatIndex(DatasetIndex.load(entry), entry / "tokens", offsets, sizes[:, :2], *sizes[:, 2:].T)


def _on_all_cores(
    encode: Callable[[list[Conversation]], list[_Encoded]], batches: Iterable[list[Conversation]]
) -> Generator[list[_Encoded], None, None]:
    """In order. Templates are rendered in Python, so threads would leave most cores idle."""
    batches = iter(batches)
    first = list(islice(batches, _PARTS_PER_WORKER * min(_MAX_WORKERS, math.ceil(usable_cpus()))))
    workers, batches = len(first) // _PARTS_PER_WORKER, chain(first, batches)
    if workers < 2 or not _can_have_workers():
        yield from map(encode, batches)
        return
    from kiln.data.loader import read_in_processes

    # A new thread has its own heap. In the one that torch's import has fragmented, tokenizing takes a fifth longer.
    thread = ThreadPoolExecutor(1)

    def in_worker(batch: list[Conversation]) -> list[_Encoded]:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork has none of the tokenizer's threads
        return thread.submit(encode, batch).result()

    with closing(read_in_processes(in_worker, batches, workers=workers, prefetch=2 * workers, piped=True)) as results:
        while True:
            with stop_signals_held():  # one that struck inside the workers' queues would hang their shutdown
                result = next(results, None)
            if result is None:
                return
            yield result


def _can_have_workers() -> bool:
    try:
        multiprocessing.get_context("fork").Lock()
    except OSError:  # their queues need semaphores, which need /dev/shm
        return False
    return not multiprocessing.current_process().daemon


def _encoded(encoder: ChatEncoder, conversations: list[Conversation]) -> list[_Encoded]:
    results: list[_Encoded] = []
    for conversation, found in zip(conversations, encoder.encode(conversations), strict=True):
        try:
            results.append(
                found if isinstance(found, Malformed) else _stored(found, encoder.drops_reasoning(conversation))
            )
        except Malformed as fault:
            results.append(fault)
    return results


def _stored(sequences: list[Tokens], loses_reasoning: bool) -> _Encoded:
    content, prompt, trained = b"", 0, 0
    for ids, is_trained in sequences:
        tokens = np.where(is_trained, ids, ids | UNTRAINED).astype(TOKEN, copy=False)
        tokens[0] |= STARTS
        content += tokens.tobytes()
        prompt, trained = max(prompt, 1 + int(is_trained[1:].argmax())), trained + int(np.count_nonzero(is_trained))
    if sequences[1:]:  # a pair teaches nothing until its two sequences differ
        prompt = max(prompt, shared_tokens(sequences[0][0], sequences[1][0]))
    lengths = [len(ids) for ids, _ in sequences] + [0]
    return content, [*lengths[:2], prompt, trained, loses_reasoning]


def shared_tokens(one: np.ndarray, other: np.ndarray) -> int:
    """The length of their common prefix."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def length_for(lengths: np.ndarray, limit: int | None) -> int:
    """Long enough for every sample that the model takes."""
    rounded = max(1, -(-int(lengths.max(initial=0)) // _ROUNDED_TO)) * _ROUNDED_TO
    return min(rounded, limit or rounded)
