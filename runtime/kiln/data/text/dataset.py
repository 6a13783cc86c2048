"""Reads the rows of a token index, and is a classifier's dataset. Batches are sliced whole."""

import mmap

import numpy as np

from kiln.data.index import as_targets
from kiln.data.loading.batch import Batch, BatchSource, Mapper, map_here
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.splits import Split
from kiln.data.text.index import TOKEN, TYPE_SHIFT, TextIndex


class TokenRows(BatchSource):
    def __init__(self, index: TextIndex, part: Split, max_length: int) -> None:
        self._max_length = max_length
        self._starts = index.offsets[part.rows]
        self._sizes = (index.offsets[part.rows + 1] - self._starts).astype(np.int32)
        size = int(index.offsets[-1]) * TOKEN.itemsize
        with index.tokens.open("rb") as file:
            self._file = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) if size else mmap.mmap(-1, TOKEN.itemsize)
        self._file.madvise(mmap.MADV_RANDOM)
        self._tokens = np.frombuffer(self._file, TOKEN)

    def token_fraction(self, token: int, *, rows: int) -> float:
        """The fraction of tokens that equal `token`, estimated from about `rows` evenly spaced rows."""
        fields = self._of_rows(np.arange(0, len(self._sizes), max(1, len(self._sizes) // rows)))
        return float(np.mean(fields["input_ids"][fields["attention_mask"] > 0] % (1 << TYPE_SHIFT) == token))

    def _of_rows(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        lengths = np.minimum(self._sizes[rows], self._max_length)
        columns = np.arange(lengths.max())
        return self._fields(self._starts[rows, None] + columns, columns < lengths[:, None])

    def _fields(self, places: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
        ids = self._tokens.take(places * mask) * mask
        # Otherwise the mapped pages would count toward this process's RSS, up to the size of the corpus.
        self._file.madvise(mmap.MADV_DONTNEED)
        return {"input_ids": ids.astype(np.int64), "attention_mask": mask.astype(np.int64)}


class RowSource(TokenRows):
    def __init__(self, index: TextIndex, part: Split, max_length: int, *, token_types: bool = False) -> None:
        super().__init__(index, part, max_length)
        self._labels = part.labels
        self._token_types = token_types
        self.lengths = np.minimum(self._sizes, max_length)

    def __len__(self) -> int:
        return len(self._sizes)

    def load_batch(self, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        fields = self._of_rows(sampled.indexes)
        if self._token_types:
            fields["token_type_ids"], fields["input_ids"] = np.divmod(fields["input_ids"], 1 << TYPE_SHIFT)
        return Batch.of(fields | {"labels": as_targets(self._labels[sampled.indexes])}, ~sampled.padding)
