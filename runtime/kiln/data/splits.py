"""Splits a dataset into training and validation samples, and checks that it is trainable. Imports no torch."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from kiln.data.holdout import hold_out
from kiln.data.index import DatasetIndex, renumbered
from kiln.data.loading.source import Unreadable
from kiln.errors import InputError
from kiln.system.checks.finding import Finding

_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT = 10_000
_MAX_SINGLETON_CLASSES = 100


@dataclass(frozen=True)
class Split:
    rows: np.ndarray
    """Row numbers in its DatasetIndex."""
    labels: np.ndarray
    keys: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True, kw_only=True)
class DataSplits:
    classes: list[str]
    train: Split
    val: Split
    skipped: int = 0
    unreadable: tuple[Unreadable, ...] = ()
    findings: Sequence[Finding] = ()
    """Warnings about the files, found while indexing."""

    def counts(self, part: Split) -> np.ndarray:
        return np.bincount(part.labels, minlength=len(self.classes))

    def digest(self, part: Split) -> str:
        """A hash of the samples' content and order. It stays the same when the files move to another machine."""
        return hashlib.sha256(part.keys.tobytes() + part.labels.tobytes()).hexdigest()[:16]


def make_splits(
    data: DatasetIndex, val: DatasetIndex | None, *, seed: int, any_order: bool, findings: Sequence[Finding] = ()
) -> DataSplits:
    """With `any_order`, the result is the same however the files' rows are sorted."""
    for flag, index in (("--data", data), ("--val", val)):
        if index is not None and not len(index):
            why = "".join(f": {sample.name}: {sample.cause}" for sample in index.unreadable[:1])
            raise InputError(f"no sample of {flag} could be read{why}.", "fix the files, or check the path.")
    classes = data.classes + (_classes_only_in(val, data) if val else [])

    def part(index: DatasetIndex) -> Split:
        rows = np.lexsort((index.labels, index.keys)) if any_order else np.arange(len(index))
        return Split(rows, renumbered(index.labels, index.classes, classes)[rows], index.keys[rows])

    whole = part(data)
    train, held = (whole, part(val)) if val else _divided(whole, seed)
    return DataSplits(
        classes=classes,
        train=train,
        val=held,
        findings=[*findings, *_merged_spellings([data, val] if val else [data])],
        skipped=data.skipped + (val.skipped if val else 0),
        unreadable=data.unreadable + (val.unreadable if val else ()),
    )


def require_trainable(splits: DataSplits, max_skipped: float) -> None:
    total = len(splits.train) + len(splits.val) + splits.skipped
    require_few_skipped(splits.skipped, total, max_skipped, next(iter(splits.unreadable), None))
    if len(splits.classes) == 1:
        cause = f"--data has one class, {splits.classes[0]!r}, and a classifier needs two."
        raise InputError(
            cause, "pass the folder that directly holds the class folders; for a table, set --label-column."
        )
    lone = int((splits.counts(splits.train) + splits.counts(splits.val) == 1).sum())
    if lone > max(_MAX_SINGLETON_CLASSES, total / 2):
        cause = f"{lone:,} of the {total:,} samples have a unique label, such as {splits.classes[0]!r}."
        raise InputError(cause, "a classifier needs several samples per class; for regression, write a --task.")


def require_few_skipped(skipped: int, total: int, most: float, example: Unreadable | None) -> None:
    if skipped > most * total:
        such_as = f", such as {example.name}: {example.cause}" if example else ""
        raise InputError(
            f"{skipped:,} of {total:,} samples cannot be read, which is over {most * 100:g}%{such_as}.",
            "fix or remove them (`kiln data PATH` lists them), or raise --max-skipped.",
        )


def _merged_spellings(indexes: list[DatasetIndex]) -> Iterator[Finding]:
    groups = []
    for name in dict.fromkeys(name for index in indexes for name in index.spellings):
        own = (index.spellings.get(name) or [name] * (name in index.classes) for index in indexes)
        if len(spellings := dict.fromkeys(chain.from_iterable(own))) > 1:
            groups.append(" = ".join(map(repr, spellings)))
    if groups:
        rest = f"; and {len(groups) - 5:,} more" if len(groups) > 5 else ""
        cause = f"labels that are spelled differently are merged into one class: {'; '.join(groups[:5])}{rest}."
        yield Finding("classes", "warning", cause, "if they are different classes, put a letter before each label.")


def _divided(whole: Split, seed: int) -> tuple[Split, Split]:
    # A group of duplicates is identified by its first row, so that the split does not depend on image encoding.
    _, first, group_of = np.unique(whole.keys, return_index=True, return_inverse=True)
    fraction = min(_HELD_OUT_FRACTION, _MAX_HELD_OUT / len(whole))
    train, held = hold_out(whole.labels, fraction, seed, first[group_of])
    return _subset(whole, train), _subset(whole, held)


def _subset(part: Split, places: np.ndarray) -> Split:
    return Split(part.rows[places], part.labels[places], part.keys[places])


def _classes_only_in(val: DatasetIndex, data: DatasetIndex) -> list[str]:
    known = set(data.classes)
    unknown = [name for name in val.classes if name not in known]
    folded = {name.casefold() for name in known}
    misspelled = [name for name in unknown if name.casefold() in folded]
    if unknown and (misspelled or unknown == val.classes):
        cause = f"the validation data has classes that --data lacks: {', '.join((misspelled or unknown)[:5])}."
        raise InputError(cause, f"use the same class names in both; --data has {', '.join(data.classes[:10])}.")
    return unknown
