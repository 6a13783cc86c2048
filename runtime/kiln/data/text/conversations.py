"""Streams conversations into a token index, and chooses their maximum length. Imports no torch."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kiln.data.cache import cached, key_of
from kiln.data.index import DatasetIndex
from kiln.data.loading.source import Unreadable
from kiln.data.splits import Split
from kiln.data.tables import Row, Table
from kiln.data.tables.chat.conversation import Conversation, Malformed, shared_length
from kiln.data.text.index import STARTS, TOKEN, UNTRAINED, TextIndex, count_text

_VERSION = 3
_NEVER_CUT_BELOW, _ROUNDED_TO = 1024, 64


@dataclass(frozen=True)
class ChatEncoder:
    identity: str
    """Changes whenever the tokens would."""
    encode: Callable[[Conversation], list[tuple[list[int], list[bool]]]]
    """The tokens, and which are trained on: of one sequence, or of the chosen and the rejected one."""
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

        def encoded() -> Iterator[Row | Unreadable]:
            for row in table.rows():
                try:
                    if isinstance(row, Row) and row.conversation:
                        sequences, loses = encoder.encode(row.conversation), encoder.drops_reasoning(row.conversation)
                        sizes.extend([*write(sequences), loses])
                    yield row
                except Malformed as fault:
                    yield Unreadable(row.place if isinstance(row, Row) else row.name, str(fault))

        def write(sequences: list[tuple[list[int], list[bool]]]) -> list[int]:
            for ids, is_trained in sequences:
                tokens = np.array(ids, TOKEN) | np.where(is_trained, 0, UNTRAINED).astype(TOKEN)
                tokens[0] |= STARTS
                file.write(tokens.tobytes())
            lengths = [len(ids) for ids, _ in sequences] + [0]
            masks = [is_trained for _, is_trained in sequences]
            # A pair teaches nothing until its two sequences differ.
            shared = shared_length(sequences[0][0], sequences[1][0]) if sequences[1:] else 0
            return [*lengths[:2], max(shared, *(mask.index(True, 1) for mask in masks)), sum(map(sum, masks))]

        with (entry / "tokens").open("wb") as file:
            count_text(table, rows=encoded()).save(entry)
        np.save(entry / "sizes.npy", np.frombuffer(sizes, np.int32).reshape(-1, 5))

    entry = cached(cache, key_of(table.files, "chat", _VERSION, table.layout, encoder.identity), fill)
    sizes = np.load(entry / "sizes.npy")
    offsets = np.concatenate([[0], np.cumsum(sizes[:, :2].sum(1), dtype=np.int64)])
    return ChatIndex(DatasetIndex.load(entry), entry / "tokens", offsets, sizes[:, :2], *sizes[:, 2:].T)


def length_for(lengths: np.ndarray, limit: int | None) -> int:
    """Long enough for every sample, except a few outliers that would dictate the memory for all."""
    usual = max(_NEVER_CUT_BELOW, 2 * int(np.quantile(lengths, 0.99))) if len(lengths) else 0
    rounded = max(1, -(-min(int(lengths.max(initial=0)), usual) // _ROUNDED_TO)) * _ROUNDED_TO
    return min(rounded, limit or rounded)
