"""Rows of a text index as a dataset: one a sample, or packed end to end. A batch is sliced out at once."""

import mmap

import numpy as np

from kiln.data.loading.batch import Batch, BatchSource, Mapper, map_here
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.splits import Split
from kiln.data.text.index import TOKEN, TextIndex


class _Rows(BatchSource):
    def __init__(self, index: TextIndex, part: Split, max_length: int) -> None:
        self._max_length = max_length
        self._starts = index.offsets[part.rows]
        self._sizes = (index.offsets[part.rows + 1] - self._starts).astype(np.int32)
        size = int(index.offsets[-1]) * TOKEN.itemsize
        with index.tokens.open("rb") as file:
            self._file = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) if size else mmap.mmap(-1, TOKEN.itemsize)
        self._file.madvise(mmap.MADV_RANDOM)
        self._tokens = np.frombuffer(self._file, TOKEN)

    def share_of_token(self, token: int, *, rows: int) -> float:
        """In so many rows, spread over the data."""
        fields = self._of_rows(np.arange(0, len(self._sizes), max(1, len(self._sizes) // rows)))
        return float(np.mean(fields["input_ids"][fields["attention_mask"] > 0] == token))

    def _of_rows(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        lengths = np.minimum(self._sizes[rows], self._max_length)
        columns = np.arange(lengths.max())
        return self._fields(self._starts[rows, None] + columns, columns < lengths[:, None])

    def _fields(self, places: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
        ids = self._tokens.take(places * mask) * mask
        # Or the mapped pages would count as this process's memory, until it held the whole corpus.
        self._file.madvise(mmap.MADV_DONTNEED)
        return {"input_ids": ids.astype(np.int64), "attention_mask": mask.astype(np.int64)}

    def _to_continue(self, fields: dict[str, np.ndarray], draws: BatchIndexes) -> Batch:
        """Each token but the first is to be predicted."""
        return Batch.of(fields, (fields["attention_mask"].sum(1) - 1).clip(0) * ~draws.padding)


class RowSource(_Rows):
    def __init__(self, index: TextIndex, part: Split, max_length: int) -> None:
        super().__init__(index, part, max_length)
        self._labels = part.labels if index.census.classes else None
        self.lengths = np.minimum(self._sizes, max_length)

    def __len__(self) -> int:
        return len(self._sizes)

    def load_batch(self, draws: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        fields = self._of_rows(draws.indexes)
        if self._labels is None:
            return self._to_continue(fields, draws)
        return Batch.of(fields | {"labels": self._labels[draws.indexes].astype(np.int64)}, ~draws.padding)


class PackedSource(_Rows):
    def __init__(self, index: TextIndex, part: Split, max_length: int) -> None:
        super().__init__(index, part, max_length)
        self._bounds = np.concatenate([[0], np.cumsum(self._sizes, dtype=np.int64)])
        # Samples overlap by a token, so that none goes unpredicted.
        self._stride = max_length - 1

    def __len__(self) -> int:
        return max(0, -(-(int(self._bounds[-1]) - 1) // self._stride))

    def load_batch(self, draws: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        firsts, end = draws.indexes * self._stride, int(self._bounds[-1])
        joined = firsts[:, None] + np.arange(min(self._max_length, end - int(firsts.min())))
        mask = joined < end
        rows = np.searchsorted(self._bounds, joined * mask, side="right") - 1
        return self._to_continue(self._fields(self._starts[rows] + joined - self._bounds[rows], mask), draws)
