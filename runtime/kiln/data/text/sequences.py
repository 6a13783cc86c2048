"""A language model's datasets: a row as each sample, or documents joined and cut into full-length samples."""

from dataclasses import replace

import numpy as np

from kiln.data.loading.batch import Batch, Mapper, map_here
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.splits import Split
from kiln.data.text.conversations import ChatIndex
from kiln.data.text.dataset import TokenRows
from kiln.data.text.index import STARTS, TYPE_SHIFT, UNTRAINED, TextIndex
from kiln.data.text.packing import IGNORED, Packing, SequenceBatch


class SequenceSource(TokenRows):
    packing: Packing

    def _batch(self, fields: dict[str, np.ndarray], sampled: BatchIndexes, *, splits_rows: bool) -> Batch:
        """A sample's weight is its number of trained tokens, so that the loss is a mean over tokens. A pair's is 1."""
        tokens, mask = fields["input_ids"], fields["attention_mask"]
        ids, columns = tokens % (1 << TYPE_SHIFT), np.arange(tokens.shape[1])
        starts = np.maximum.accumulate(columns * ((tokens & STARTS > 0) & splits_rows), axis=1)
        positions = (columns - starts) * mask
        is_trained = (positions > 0) & (tokens & UNTRAINED == 0)
        fields = fields | {"input_ids": ids, "position_ids": positions, "labels": np.where(is_trained, ids, IGNORED)}
        weights = (is_trained.any(1) if self.packing.pairs else is_trained.sum(1)) * ~sampled.padding
        batch = SequenceBatch.of(fields, weights)
        return replace(batch, tokens=int(mask[~sampled.padding].sum()), packing=self.packing)


class RowSequences(SequenceSource):
    """Each of a row's sequences is truncated to `max_length`."""

    def __init__(self, index: TextIndex, part: Split, max_length: int, *, packs: bool) -> None:
        super().__init__(index, part, max_length)
        whole = index.lengths[part.rows] if isinstance(index, ChatIndex) else self._sizes[:, None]
        self._first_lengths, self._kept = whole[:, 0], np.minimum(whole, max_length)
        self.lengths = self._kept.sum(1)
        self.groups_by_length = not packs
        pairs = bool(whole[:, 1:].any())
        self.packing = Packing(
            packs=packs,
            longest_sample=int(self.lengths.max(initial=2)),
            longest_sequence=int(self._kept.max(initial=2)),
            pairs=pairs,
        )

    def __len__(self) -> int:
        return len(self._sizes)

    def load_batch(self, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        rows = sampled.indexes
        columns, kept = np.arange(self.lengths[rows].max()), self._kept[rows, :1]
        places = self._starts[rows, None] + columns + (columns >= kept) * (self._first_lengths[rows, None] - kept)
        fields = self._fields(places, columns < self.lengths[rows, None])
        return self._batch(fields, sampled, splits_rows=self.packing.pairs)


class JoinedDocuments(SequenceSource):
    def __init__(self, index: TextIndex, part: Split, max_length: int, *, separate: bool) -> None:
        """With `separate`, attention stays within each document."""
        super().__init__(index, part, max_length)
        self._bounds = np.concatenate([[0], np.cumsum(self._sizes, dtype=np.int64)])
        # Samples overlap by a token, so that every token is predicted.
        self._stride = max_length - 1
        self.packing = Packing(packs=separate, longest_sample=max_length, longest_sequence=max_length)

    def __len__(self) -> int:
        return max(0, -(-(int(self._bounds[-1]) - 1) // self._stride))

    def load_batch(self, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
        firsts, end = sampled.indexes * self._stride, int(self._bounds[-1])
        joined = firsts[:, None] + np.arange(min(self._max_length, end - int(firsts.min())))
        mask = joined < end
        rows = np.searchsorted(self._bounds, joined * mask, side="right") - 1
        fields = self._fields(self._starts[rows] + joined - self._bounds[rows], mask)
        return self._batch(fields, sampled, splits_rows=self.packing.packs)
