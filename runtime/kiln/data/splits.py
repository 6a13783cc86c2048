"""Which samples train and which validate, and what is amiss with them. Imports no torch."""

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

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 10_000
_MOST_LONE_CLASSES = 100


@dataclass(frozen=True)
class Split:
    rows: np.ndarray
    """Places in its census."""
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
    remarks: Sequence[Finding] = ()
    """On the files themselves."""

    def counts(self, part: Split) -> np.ndarray:
        return np.bincount(part.labels, minlength=len(self.classes))

    def digest(self, part: Split) -> str:
        """Of the samples' content and order, so that it holds when the files move to another machine."""
        return hashlib.sha256(part.keys.tobytes() + part.labels.tobytes()).hexdigest()[:16]


def make_splits(
    data: DatasetIndex, val: DatasetIndex | None, *, seed: int, any_order: bool, remarks: Sequence[Finding] = ()
) -> DataSplits:
    """With `any_order`, the result is the same however the files' rows are sorted."""
    for flag, census in (("--data", data), ("--val", val)):
        if census is not None and not len(census):
            why = "".join(f": {sample.name}: {sample.cause}" for sample in census.unreadable[:1])
            raise InputError(f"no sample of {flag} could be read{why}.", "mend the files, or check the path.")
    classes = data.classes + (_classes_only_in(val, data) if val else [])

    def part(census: DatasetIndex) -> Split:
        rows = np.lexsort((census.labels, census.keys)) if any_order else np.arange(len(census))
        return Split(rows, renumbered(census.labels, census.classes, classes)[rows], census.keys[rows])

    whole = part(data)
    train, held = (whole, part(val)) if val else _divided(whole, seed)
    return DataSplits(
        classes=classes,
        train=train,
        val=held,
        remarks=[*remarks, *_merged_spellings([data, val] if val else [data])],
        skipped=data.skipped + (val.skipped if val else 0),
        unreadable=data.unreadable + (val.unreadable if val else ()),
    )


def require_trainable(selection: DataSplits, max_skipped: float) -> None:
    total = len(selection.train) + len(selection.val) + selection.skipped
    require_few_skipped(selection.skipped, total, max_skipped, next(iter(selection.unreadable), None))
    if len(selection.classes) == 1:
        cause = f"--data has one class, {selection.classes[0]!r}, and a classifier needs two."
        raise InputError(cause, "give the folder that directly holds the class folders; for a table, --label-column.")
    lone = int((selection.counts(selection.train) + selection.counts(selection.val) == 1).sum())
    if lone > max(_MOST_LONE_CLASSES, total / 2):
        cause = f"{lone:,} of the {total:,} samples have a label that no other has, such as {selection.classes[0]!r}."
        raise InputError(cause, "a classifier needs several samples of a class; for regression, write a --task.")


def require_few_skipped(skipped: int, total: int, most: float, example: Unreadable | None) -> None:
    if skipped > most * total:
        such_as = f", such as {example.name}: {example.cause}" if example else ""
        raise InputError(
            f"{skipped:,} of {total:,} samples cannot be read, which is over {most * 100:g}%{such_as}.",
            "mend or remove them (`kiln data PATH` names them), or raise --max-skipped.",
        )


def _merged_spellings(censuses: list[DatasetIndex]) -> Iterator[Finding]:
    groups = []
    for name in dict.fromkeys(name for census in censuses for name in census.spellings):
        own = (census.spellings.get(name) or [name] * (name in census.classes) for census in censuses)
        if len(spellings := dict.fromkeys(chain.from_iterable(own))) > 1:
            groups.append(" = ".join(map(repr, spellings)))
    if groups:
        rest = f"; and {len(groups) - 5:,} more" if len(groups) > 5 else ""
        cause = f"labels that are spelt differently are taken as one class: {'; '.join(groups[:5])}{rest}."
        yield Finding("classes", "warning", cause, "if they are different classes, put a letter before each label.")


def _divided(whole: Split, seed: int) -> tuple[Split, Split]:
    # A group is known by its first place, so that the split does not hang on how a picture is encoded.
    _, first, group_of = np.unique(whole.keys, return_index=True, return_inverse=True)
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(whole))
    train, held = hold_out(whole.labels, share, seed, first[group_of])
    return _subset(whole, train), _subset(whole, held)


def _subset(part: Split, places: np.ndarray) -> Split:
    return Split(part.rows[places], part.labels[places], part.keys[places])


def _classes_only_in(val: DatasetIndex, data: DatasetIndex) -> list[str]:
    known = set(data.classes)
    unknown = [name for name in val.classes if name not in known]
    folded = {name.casefold() for name in known}
    misspelt = [name for name in unknown if name.casefold() in folded]
    if unknown and (misspelt or unknown == val.classes):
        cause = f"the validation data has classes that --data lacks: {', '.join((misspelt or unknown)[:5])}."
        raise InputError(cause, f"name the classes alike in both; --data has {', '.join(data.classes[:10])}.")
    return unknown
