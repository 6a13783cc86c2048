"""Datasets over a token index: one row per sample, or rows packed end to end. Batches are sliced whole."""

import mmap

import numpy as np

from kiln.data.index import as_targets
from kiln.data.loading.batch import Batch, BatchSource, Mapper, map_here
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.splits import Split
from kiln.data.text.index import TOKEN, TYPE_SHIFT, TextIndex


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

    def _causal_lm_batch(self, fields: dict[str, np.ndarray], sampled: BatchIndexes) -> Batch:
        """A causal LM batch: a sample's weight is its number of predicted tokens, which is all but the first."""
        return Batch.of(fields, (fields["attention_mask"].sum(1) - 1).clip(0) * ~sampled.padding)


class RowSource(_Rows):
    def __init__(self, index: TextIndex, part: Split, max_length: int, *, token_types: bool = False) -> None:
        super().__init__(index, part, max_length)
        self._labels = part.labels if index.samples.classes or part.labels.ndim > 1 else None
        self._token_types = token_types
        self.lengths = np.minimum(self._sizes, max_length)

    def __len__(self) -> int:
        return len(self._sizes)

    def load_batch(self, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        fields = self._of_rows(sampled.indexes)
        if self._labels is None:
            return self._causal_lm_batch(fields, sampled)
        if self._token_types:
            fields["token_type_ids"], fields["input_ids"] = np.divmod(fields["input_ids"], 1 << TYPE_SHIFT)
        return Batch.of(fields | {"labels": as_targets(self._labels[sampled.indexes])}, ~sampled.padding)


class PackedSource(_Rows):
    def __init__(self, index: TextIndex, part: Split, max_length: int) -> None:
        super().__init__(index, part, max_length)
        self._bounds = np.concatenate([[0], np.cumsum(self._sizes, dtype=np.int64)])
        # Samples overlap by a token, so that every token is predicted.
        self._stride = max_length - 1

    def __len__(self) -> int:
        return max(0, -(-(int(self._bounds[-1]) - 1) // self._stride))

    def load_batch(self, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        firsts, end = sampled.indexes * self._stride, int(self._bounds[-1])
        joined = firsts[:, None] + np.arange(min(self._max_length, end - int(firsts.min())))
        mask = joined < end
        rows = np.searchsorted(self._bounds, joined * mask, side="right") - 1
        return self._causal_lm_batch(self._fields(self._starts[rows] + joined - self._bounds[rows], mask), sampled)
