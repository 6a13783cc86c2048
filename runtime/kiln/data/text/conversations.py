"""Streams conversations into a token index, and chooses their maximum length. Imports torch only for workers."""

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

import numpy as np

from kiln.data.cache import cached, key_of
from kiln.data.index import DatasetIndex
from kiln.data.loading.source import Unreadable
from kiln.data.splits import Split
from kiln.data.tables import Row, Table
from kiln.data.tables.chat.conversation import Conversation, Malformed
from kiln.data.text.index import STARTS, TOKEN, UNTRAINED, TextIndex, count_text, in_parts
from kiln.signals import stop_signals_held
from kiln.system.machine import usable_cpus

_VERSION = 4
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

    entry = cached(cache, key_of(table.files, "chat", _VERSION, table.layout, encoder.identity), fill)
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
    from kiln.data.loading.worker_processes import read_in_processes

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
