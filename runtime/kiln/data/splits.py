"""Splits a dataset so that no score leaks, and checks that it is trainable. Imports no torch."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from kiln.console import some
from kiln.data.index import DatasetIndex, class_counts, renumbered
from kiln.data.sampler import Unreadable
from kiln.data.spec import SPLITS, DataSpec
from kiln.errors import Finding, InputError
from kiln.settings.specs import CLASSIFICATION, Target, target_of

_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT = 10_000
_MAX_SINGLETON_CLASSES = 100
_MAX_GROUP = 0.25
"""An opening that more of the samples share is a preamble or a topic, and not their prompt."""
_SAME_DATA = 0.9
_NAMES = {"train": "training", "val": "validation", "test": "test"}

_DIFFERENT_BALANCE = 0.15
"""The fraction of one split's samples that would need another label to match the other split."""


def hold_out(
    labels: np.ndarray, fraction: float, seed: int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation indexes, stratified by class.

    Samples of one group stay in the same split. A class with a single group goes to the training split.
    """
    _, first, group_of = np.unique(
        np.arange(len(labels)) if groups is None else groups, return_index=True, return_inverse=True
    )
    rng = np.random.default_rng(seed)
    held = np.zeros(len(first), dtype=bool)
    by_class = np.argsort(labels[first], kind="stable")
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[first][by_class])) + 1):
        count = min(len(members) - 1, max(1, round(fraction * len(members))))
        held[rng.choice(members, count, replace=False)] = True
    return np.flatnonzero(~held[group_of]), np.flatnonzero(held[group_of])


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
    test: Split | None = None
    objective: str = CLASSIFICATION
    skipped: int = 0
    unreadable: tuple[Unreadable, ...] = ()
    findings: Sequence[Finding] = ()
    """Warnings about the files, found while indexing."""
    dropped: Sequence[str] = ()
    """Says which samples were left out of one split, since another has them."""
    marked: Sequence[str] = ()
    """The splits that are rows of the training data, which name them."""
    spec: DataSpec = field(default_factory=DataSpec)

    @property
    def target(self) -> Target | None:
        return target_of(self.objective)

    def parts(self) -> dict[str, Split]:
        return {"train": self.train, "val": self.val} | ({"test": self.test} if self.test else {})

    def keys(self) -> dict[str, np.ndarray]:
        """The samples that were trained on, and those that stand for the run's score."""
        held = "test" if "test" in self.marked and self.test else "val"
        return {"train": self.train.keys, held: self.parts()[held].keys}

    def keys_as_npz(self) -> bytes:
        arrays: dict[str, Any] = self.keys()
        np.savez(content := io.BytesIO(), **arrays)
        return content.getvalue()

    def counts(self, part: Split) -> np.ndarray:
        return class_counts(part.labels, len(self.classes))

    def digest(self, part: Split) -> str:
        """A hash of the samples' content and order. It stays the same when the files move to another machine."""
        return hashlib.sha256(part.keys.tobytes() + part.labels.tobytes()).hexdigest()[:16]


def classes_of(data: DatasetIndex, val: DatasetIndex | None, objective: str) -> list[str]:
    for flag, index in (("--data", data), ("--val", val)):
        if index is not None:
            _require_samples(index, flag)
    return data.classes + (_classes_only_in(val, data) if val and target_of(objective) != Target.NUMBER else [])


def make_splits(
    indexes: dict[str, DatasetIndex],
    *,
    objective: str,
    seed: int,
    any_order: bool,
    separate: bool = True,
    findings: Sequence[Finding] = (),
) -> DataSplits:
    """`indexes` has those of SPLITS that are given. With `any_order`, the order of the files' rows has no effect.

    Validation is held out if it is not given. With `separate`, no sample or prompt is left in two splits.
    """
    data, val = indexes["train"], indexes.get("val")
    classes = classes_of(data, val, objective)

    def whole(index: DatasetIndex) -> Split:
        labels = _labels_for(index, classes)
        ties = [labels] if labels.ndim == 1 else [labels.argmax(1), labels.sum(1)]
        rows = np.lexsort((*ties, index.keys)) if any_order else np.arange(len(index))
        return Split(rows, labels[rows], index.keys[rows])

    parts = {name: whole(index) for name, index in indexes.items() if name != "test"}
    if "test" in indexes:
        parts["test"] = split_like(indexes["test"], classes, "--test")
    # A file in which no row is marked for training was given to be trained on all the same.
    marked = []
    if separate and len(data.marks) and not data.marks.all():
        every = parts.pop("train")
        marks = data.marks[every.rows]
        for number, name in enumerate(SPLITS):
            if name not in parts and (marks == number).any():
                parts[name] = _subset(every, marks == number)
                marked.append(name)
    dropped = list(_drop_overlap(parts, indexes)) if separate else []
    if "val" not in parts:
        parts["train"], parts["val"] = _divided(parts["train"], data.prompts if separate else data.prompts[:0], seed)
    return DataSplits(
        classes=classes,
        objective=objective,
        train=_weighted(parts["train"], data.weights, seed),
        val=parts["val"],
        test=parts.get("test"),
        dropped=dropped,
        marked=marked,
        findings=[*findings, *_merged_spellings([data, val] if val else [data])],
        skipped=data.skipped + (val.skipped if val else 0),
        unreadable=data.unreadable + (val.unreadable if val else ()),
    )


def _drop_overlap(parts: dict[str, Split], indexes: dict[str, DatasetIndex]) -> Iterator[str]:
    """From the first of two splits, so that a published score stays comparable; unless that takes most of it.

    Two splits that are the same data, as in an overfitting test, both stay.
    """

    def keys_of(name: str) -> np.ndarray:
        index = indexes.get(name, indexes["train"])
        return index.prompts[parts[name].rows, 1] if len(index.prompts) else parts[name].keys

    for first, second in (("val", "test"), ("train", "test"), ("train", "val")):
        if first not in parts or second not in parts:
            continue
        shared, in_second = np.isin(keys_of(first), keys_of(second)), np.isin(keys_of(second), keys_of(first))
        if min(shared.mean(), in_second.mean()) > _SAME_DATA and (shared.all() or in_second.all()):
            continue
        if shared.mean() > 0.5 and not in_second.all():
            first, second, shared = second, first, in_second
        if shared.any():
            parts[first] = _subset(parts[first], ~shared)
            yield f"{shared.sum():,} {_NAMES[first]} samples are left out, since the {_NAMES[second]} data has them"


def _weighted(part: Split, weights: np.ndarray, seed: int) -> Split:
    if not len(weights):
        return part
    # In a random order, each sample gets the copies that bring the running total up to date.
    order = np.random.default_rng(seed).permutation(len(part))
    order = order[np.argsort(weights[part.rows[order]], kind="stable")]
    totals = np.round(np.cumsum(weights[part.rows[order]], dtype=np.float64)).astype(np.int64)
    return _subset(part, np.sort(np.repeat(order, np.diff(totals, prepend=0))))


def split_like(index: DatasetIndex, classes: list[str], place: str) -> Split:
    """All of the index, with its labels numbered as in `classes`."""
    _require_samples(index, place)
    if index.labels.dtype.kind != "f" and (unknown := [name for name in index.classes if name not in classes]):
        cause = f"{place} has labels that the model lacks: {', '.join(map(repr, unknown[:5]))}."
        raise InputError(cause, f"use the model's labels: {', '.join(map(repr, classes[:10]))}.")
    return Split(np.arange(len(index)), _labels_for(index, classes), index.keys)


def _labels_for(index: DatasetIndex, classes: list[str]) -> np.ndarray:
    return index.labels if index.labels.dtype.kind == "f" else renumbered(index.labels, index.classes, classes)


def _require_samples(index: DatasetIndex, place: str) -> None:
    if not len(index):
        why = "".join(f": {sample.name}: {sample.cause}" for sample in index.unreadable[:1])
        raise InputError(f"no sample of {place} could be read{why}.", "fix the files, or check the path.")


def require_trainable(splits: DataSplits, max_skipped: float) -> None:
    total = len(splits.train) + len(splits.val) + splits.skipped
    require_few_skipped(splits.skipped, total, max_skipped, next(iter(splits.unreadable), None))
    if splits.target == Target.NUMBER and not np.ptp(splits.train.labels):
        cause = f"every label of --data is {splits.train.labels[0, 0]:g}, so there is nothing to learn."
        raise InputError(cause, "choose another column with --label-column.")
    if splits.target == Target.LABEL_SET and len(splits.classes) < 2:
        cause = f"multi-label needs two different labels, and --data has {splits.classes or 'none'}."
        raise InputError(cause, "list the columns in --label-column, as in toxic,insult; or drop --objective.")
    if splits.target != Target.CLASS:
        return
    if len(splits.classes) == 1:
        cause = f"--data has one class, {splits.classes[0]!r}, and a classifier needs two."
        raise InputError(
            cause, "pass the folder that directly holds the class folders; for a table, set --label-column."
        )
    lone = int((splits.counts(splits.train) + splits.counts(splits.val) == 1).sum())
    if lone > max(_MAX_SINGLETON_CLASSES, total / 2):
        cause = f"{lone:,} of the {total:,} samples have a unique label, such as {splits.classes[0]!r}."
        raise InputError(
            cause, "a classifier needs several samples per class; for numbers, use --objective regression."
        )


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
        own = (index.spellings.get(name) or ([name] if name in index.classes else []) for index in indexes)
        if len(spellings := dict.fromkeys(chain.from_iterable(own))) > 1:
            groups.append(" = ".join(map(repr, spellings)))
    if groups:
        rest = f"; and {len(groups) - 5:,} more" if len(groups) > 5 else ""
        cause = f"labels that are spelled differently are merged into one class: {'; '.join(groups[:5])}{rest}."
        yield Finding(
            "classes", "warning", cause, "if they are different classes, give them different names, each with a letter."
        )


def _divided(whole: Split, prompts: np.ndarray, seed: int) -> tuple[Split, Split]:
    keys = whole.keys
    if len(prompts):
        openings, whole_prompts = prompts[whole.rows].T
        _, opening_of, sizes = np.unique(openings, return_inverse=True, return_counts=True)
        keys = np.where(sizes[opening_of] > _MAX_GROUP * len(whole), whole_prompts, openings)
    # A group is identified by its first row, so that the split does not depend on image encoding.
    _, first, group_of = np.unique(keys, return_index=True, return_inverse=True)
    fraction = min(_HELD_OUT_FRACTION, _MAX_HELD_OUT / len(whole))
    strata = whole.labels if whole.labels.ndim == 1 else np.zeros(len(whole), np.int32)
    train, held = hold_out(strata, fraction, seed, first[group_of])
    return _subset(whole, train), _subset(whole, held)


def _subset(part: Split, places: np.ndarray) -> Split:
    return Split(part.rows[places], part.labels[places], part.keys[places])


def _classes_only_in(val: DatasetIndex, data: DatasetIndex) -> list[str]:
    known = set(data.classes)
    unknown = [name for name in val.classes if name not in known]
    if unknown and unknown == val.classes:
        cause = f"the validation data has classes that --data lacks: {', '.join(unknown[:5])}."
        raise InputError(cause, f"use the same class names in both; --data has {', '.join(data.classes[:10])}.")
    return unknown


def check_data_quality(splits: DataSplits) -> list[Finding]:
    rules = (
        _in_both_splits,
        _in_two_classes,
        _missing_classes,
        _different_balance,
        _singleton_classes,
        _no_validation,
    )
    return [*splits.findings, *(finding for rule in rules for finding in rule(splits))]


def _in_both_splits(splits: DataSplits) -> Iterator[Finding]:
    sides = ((splits.val, "validation", "in both splits"), (splits.test, "test", "in the training data too"))
    for part, side, where in sides:
        if part and (count := int(np.isin(part.keys, splits.train.keys).sum())):
            cause = f"{count:,} of the {len(part):,} {side} samples are {where}"
            fix = "to measure it on data that it has not seen, start a run with other data or none for that split."
            yield Finding("overlap", "warning", f"{cause}, so their score is a training score.", fix)
    if splits.test and (count := int(np.isin(splits.test.keys, splits.val.keys).sum())):
        cause = f"{count:,} of the {len(splits.test):,} test samples are in the validation data, so their score is "
        yield Finding("overlap", "warning", f"{cause}a validation score.", "give --val and --test different data.")


def _in_two_classes(splits: DataSplits) -> Iterator[Finding]:
    if splits.target != Target.CLASS:
        return
    order = np.argsort(splits.train.keys)
    keys, labels = splits.train.keys[order], splits.train.labels[order]
    if len(clashes := np.flatnonzero((keys[1:] == keys[:-1]) & (labels[1:] != labels[:-1]))):
        one, other = (splits.classes[label] for label in labels[clashes[0] : clashes[0] + 2])
        count = len(np.unique(keys[clashes]))
        cause = f"{count:,} training samples are in more than one class, such as in both {one!r} and {other!r}."
        yield Finding("classes", "warning", cause, "look for a copy or a link in the wrong class, or fix the labels.")


def _missing_classes(splits: DataSplits) -> Iterator[Finding]:
    sides = (
        (splits.train, "training", "the model cannot learn them: add samples, or correct the labels."),
        (splits.val, "validation", "the validation metrics do not cover them: add samples."),
    )
    for part, side, fix in sides:
        missing = [name for name, count in zip(splits.classes, splits.counts(part), strict=False) if not count]
        if missing and len(part):
            yield Finding("classes", "warning", f"classes missing from the {side} split: {some(missing, most=5)}.", fix)


def _different_balance(splits: DataSplits) -> Iterator[Finding]:
    if splits.target != Target.CLASS or not len(splits.val):
        return
    train, val = (splits.counts(part) / len(part) for part in (splits.train, splits.val))
    gaps = np.abs(train - val)
    # A small split differs by chance alone.
    by_chance = np.sqrt(train * (1 - train) / len(splits.val)).sum()
    if gaps.sum() / 2 > max(_DIFFERENT_BALANCE, by_chance):
        worst = int(gaps.argmax())
        cause = (
            f"the splits have a very different label balance: {splits.classes[worst]} is "
            f"{train[worst]:.0%} of training and {val[worst]:.0%} of validation."
        )
        yield Finding("balance", "warning", cause, "if the data was split while sorted by label, omit --val.")


def _singleton_classes(splits: DataSplits) -> Iterator[Finding]:
    counts = splits.counts(splits.train) + splits.counts(splits.val)
    if lone := [name for name, count in zip(splits.classes, counts, strict=False) if count == 1]:
        cause = f"some classes have a single sample: {some(lone, most=5)}."
        yield Finding("classes", "warning", cause, "look for a mistyped label, or a row of totals.")


def _no_validation(splits: DataSplits) -> Iterator[Finding]:
    if not len(splits.val):
        yield Finding(
            "split", "warning", "there is too little data for a validation split.", "add data, or pass --val."
        )
