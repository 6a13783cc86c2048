"""The datasets over a file of tokens: rows for a classifier, and packed sequences for a language model."""

import heapq
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from kiln.data.batch import Batch, BatchSource, Mapper, MicroBatch, map_here
from kiln.data.index import as_targets
from kiln.data.sampler import BatchIndexes
from kiln.data.splits import Split
from kiln.data.tokens import STARTS, TOKEN, TYPE_SHIFT, UNTRAINED, ChatIndex, TextIndex

IGNORED = -100
"""The label of a token that is not trained on, as in Transformers."""
_SPARE_BOUNDS = 4
"""For the padding, which is more than one sequence where the samples are short."""
_SIZES_PER_DOUBLING, _FINEST_SIZE = 8, 64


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


@dataclass(frozen=True, kw_only=True)
class Packing:
    packs: bool
    longest_sample: int
    """A micro-batch of size N holds N times this many tokens."""
    longest_sequence: int
    pairs: bool = False
    """Whether a sample is a chosen and a rejected sequence."""


class _Sequence(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    slot: int
    """Where its tokens' scores are summed."""


@dataclass(frozen=True)
class SequenceBatch(Batch):
    """Its fields have a row for each sample, whose `position_ids` restart at each sequence in it."""

    packing: Packing = Packing(packs=False, longest_sample=2, longest_sequence=2)

    def laid_out(self, most: int, *, few_shapes: bool, agree: Callable[[int], int]) -> Batch:
        fields = {name: tensor.numpy() for name, tensor in self.tensors.items()}
        lengths, weights = fields["attention_mask"].sum(1), self.weights.numpy()
        rows = sorted(np.flatnonzero(weights > 0).tolist(), key=lambda row: -lengths[row])
        if self.packing.packs:
            groups = _balanced(rows, lengths, most * self.packing.longest_sample)
        else:
            groups = [rows[start : start + most] for start in range(0, len(rows), most)]
        groups += [[]] * (agree(max(1, len(groups))) - len(groups))
        slots, sequences = len(self), len(self) * (1 + self.packing.pairs)
        parts = [list(self._sequences(fields, lengths, group)) or [_NOTHING] for group in groups]
        width = _rounded(max(sum(len(each.ids) for each in part) for part in parts)) if few_shapes else 0
        tensors, laid_weights = dict[str, Any](), np.zeros((len(groups), slots), np.float32)
        for number, (group, part) in enumerate(zip(groups, parts, strict=True)):
            laid_weights[number, : len(group)] = weights[group]
            inputs, starts = (
                _packed(part, width, self.packing.longest_sequence, sequences)
                if self.packing.packs
                else _padded(part, self.packing.longest_sequence if few_shapes else 0)
            )
            step = max(1, inputs["input_ids"].size // 4) if few_shapes else 1
            inputs |= _targets(part, starts, sequences, step)
            tensors |= {f"{number}/{name}": _as_tensor(value) for name, value in inputs.items()}
        return _LaidOut(tensors, torch.from_numpy(laid_weights), self.total_weight, self.samples)

    def _sequences(self, fields: dict[str, np.ndarray], lengths: np.ndarray, group: list[int]) -> Iterator[_Sequence]:
        for slot, row in enumerate(group):
            starts = np.flatnonzero(fields["position_ids"][row, : lengths[row]] == 0).tolist()
            for number, (start, end) in enumerate(zip(starts, [*starts[1:], lengths[row]], strict=True)):
                own = 2 * slot + number if self.packing.pairs else slot
                yield _Sequence(fields["input_ids"][row, start:end], fields["labels"][row, start:end], own)


_NOTHING = _Sequence(np.zeros(2, np.int64), np.array([IGNORED, 0]), 0)
"""For a rank that has fewer micro-batches than another, and must make the same calls. Its weight is zero."""


@dataclass(frozen=True)
class _LaidOut(Batch):
    """Its fields are named NUMBER/NAME, and its weights have a row for each micro-batch."""

    def laid_out_parts(self) -> list[Batch]:
        return [
            replace(self, tensors={f"0/{name}": each for name, each in self._fields(number).items()}, weights=weights)
            for number, weights in enumerate(self.weights.split(1))
        ]

    def split(self, most: int) -> Iterator[MicroBatch]:
        for number, weights in enumerate(self.weights):
            yield MicroBatch(self._fields(number) | {"weights": weights}, weights)

    def _fields(self, number: int) -> dict[str, Any]:
        prefix = f"{number}/"
        return {name.removeprefix(prefix): each for name, each in self.tensors.items() if name.startswith(prefix)}


def _balanced(rows: list[int], lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """The fewest groups within `capacity` that come of giving each row, longest first, to the lightest."""
    for count in range(-(-int(lengths[rows].sum()) // capacity), len(rows)):
        groups: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
        for row in rows:
            tokens, number, group = groups[0]
            heapq.heapreplace(groups, (tokens + int(lengths[row]), number, [*group, row]))
        if max(groups)[0] <= capacity:
            return [group for _, _, group in sorted(groups, reverse=True)]
    return [[row] for row in rows]


def _packed(
    sequences: list[_Sequence], width: int, longest: int, usual_count: int
) -> tuple[dict[str, Any], np.ndarray]:
    """One row. With a `width`, it is filled up with sequences of padding, and has bounds for over `usual_count`."""
    lengths = [len(each.ids) for each in sequences]
    starts, padding = np.cumsum([0, *lengths[:-1]]), max(0, width - sum(lengths))
    lengths += [min(longest, padding - done) for done in range(0, padding, longest)]
    fields: dict[str, Any] = {
        "input_ids": np.pad(np.concatenate([each.ids for each in sequences]), (0, padding))[None],
        "position_ids": np.concatenate([np.arange(length) for length in lengths])[None],
    }
    if not width:
        return fields | {"lengths": tuple(lengths)}, starts
    count = usual_count + _SPARE_BOUNDS
    while count < len(lengths):  # joined documents
        count *= 2
    bounds = np.pad(np.cumsum([0, *lengths]), (0, count - len(lengths)), "edge")
    return fields | {"bounds": bounds.astype(np.int32)}, starts


def _padded(sequences: list[_Sequence], rounded_up_to: int) -> tuple[dict[str, Any], np.ndarray]:
    """A row for each sequence. `rounded_up_to` is 0 for no more padding than is needed."""
    lengths = np.array([len(each.ids) for each in sequences])
    width = max(longest := int(lengths.max()), min(_rounded(longest), rounded_up_to))
    ids = np.stack([np.pad(each.ids, (0, width - len(each.ids))) for each in sequences])
    mask = (np.arange(width) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask}, width * np.arange(len(sequences))


def _targets(sequences: list[_Sequence], starts: np.ndarray, slots: int, step: int) -> dict[str, np.ndarray]:
    """The places whose next token is trained on. They are padded to a multiple of `step`, with a slot of their own."""
    own = [np.flatnonzero(each.labels[1:] != IGNORED) for each in sequences]
    owners = np.repeat([each.slot for each in sequences], list(map(len, own)))
    fill = (0, -len(owners) % step)
    return {
        "places": np.pad(np.concatenate([start + at for start, at in zip(starts, own, strict=True)]), fill),
        "targets": np.pad(np.concatenate([each.labels[at + 1] for each, at in zip(sequences, own, strict=True)]), fill),
        "slots": np.pad(owners, fill, constant_values=slots),
        "counts": np.bincount(owners, minlength=slots).astype(np.float32),
    }


def _rounded(tokens: int) -> int:
    """Up to one of a few sizes, so that padding adds at most an eighth."""
    multiple = max(_FINEST_SIZE, 2 ** (tokens - 1).bit_length() // (2 * _SIZES_PER_DOUBLING))
    return -(-tokens // multiple) * multiple


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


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
