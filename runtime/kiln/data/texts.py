"""Rows of a text index as a data set: one a sample, or packed end to end."""

import os
import weakref

import numpy as np

from kiln.data.selection import Part
from kiln.data.source import Sample
from kiln.data.text_index import TOKEN, TextIndex


class _Rows:
    def __init__(self, index: TextIndex, part: Part, max_length: int) -> None:
        self._max_length = max_length
        self._starts = index.offsets[part.rows]
        self._sizes = (index.offsets[part.rows + 1] - self._starts).astype(np.int32)
        # Read, not mapped: mapped pages would count as this process's memory until it held the whole corpus.
        self._file = os.open(index.tokens, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def share_of_token(self, token: int, *, rows: int) -> float:
        """In so many rows, spread over the data."""
        spread = range(0, len(self._sizes), max(1, len(self._sizes) // rows))
        return float(np.mean(np.concatenate([self._read(row, 0, self._max_length) for row in spread]) == token))

    def _read(self, row: int, skip: int, most: int) -> np.ndarray:
        count, start = min(most, int(self._sizes[row]) - skip), int(self._starts[row]) + skip
        return np.frombuffer(os.pread(self._file, count * TOKEN.itemsize, start * TOKEN.itemsize), TOKEN)

    def _fields(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        return {"input_ids": tokens.astype(np.int64), "attention_mask": np.ones(len(tokens), np.int64)}

    def _to_continue(self, tokens: np.ndarray) -> Sample:
        """Each token but the first is to be predicted."""
        return Sample(self._fields(tokens), weight=max(0, len(tokens) - 1))


class RowSource(_Rows):
    def __init__(self, index: TextIndex, part: Part, max_length: int) -> None:
        super().__init__(index, part, max_length)
        self._labels = part.labels if index.census.classes else None
        self.lengths = np.minimum(self._sizes, max_length)

    def __len__(self) -> int:
        return len(self._sizes)

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        tokens = self._read(index, 0, self._max_length)
        if self._labels is None:
            return self._to_continue(tokens)
        return Sample(self._fields(tokens) | {"labels": np.array(self._labels[index], np.int64)})


class PackedSource(_Rows):
    def __init__(self, index: TextIndex, part: Part, max_length: int) -> None:
        super().__init__(index, part, max_length)
        self._bounds = np.concatenate([[0], np.cumsum(self._sizes, dtype=np.int64)])
        # Samples overlap by a token, so that none goes unpredicted.
        self._stride = max_length - 1

    def __len__(self) -> int:
        return max(0, -(-(int(self._bounds[-1]) - 1) // self._stride))

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        at = index * self._stride
        end, pieces = min(at + self._max_length, int(self._bounds[-1])), []
        while at < end:
            row = int(np.searchsorted(self._bounds, at, side="right")) - 1
            pieces.append(self._read(row, at - int(self._bounds[row]), end - at))
            at += len(pieces[-1])
        return self._to_continue(np.concatenate(pieces))
