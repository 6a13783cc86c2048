"""Finds dataset problems, such as leakage and label imbalance, before training starts. Imports no torch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from kiln.data.splits import DataSplits
from kiln.settings.objectives import CLASSIFICATION
from kiln.system.checks.finding import Finding

_DIFFERENT_BALANCE = 0.15
"""The fraction of one split's samples that would need another label to match the other split."""


def check_data_quality(splits: DataSplits) -> list[Finding]:
    rules = (
        _in_both_splits,
        _in_two_classes,
        _missing_classes,
        _different_balance,
        _classes_alike,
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
    if splits.objective != CLASSIFICATION:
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
            yield Finding("classes", "warning", f"classes missing from the {side} split: {_some(missing)}.", fix)


def _different_balance(splits: DataSplits) -> Iterator[Finding]:
    if splits.objective != CLASSIFICATION or not len(splits.val):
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


def _classes_alike(splits: DataSplits) -> Iterator[Finding]:
    spellings = defaultdict(list)
    for name in splits.classes:
        spellings[name.casefold().strip()].append(name)
    if alike := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        cause = f"some classes differ only in letter case or spaces: {_some(alike)}."
        yield Finding("classes", "warning", cause, "if they are one class, spell them the same way.")


def _singleton_classes(splits: DataSplits) -> Iterator[Finding]:
    counts = splits.counts(splits.train) + splits.counts(splits.val)
    if lone := [name for name, count in zip(splits.classes, counts, strict=False) if count == 1]:
        cause = f"some classes have a single sample: {_some(lone)}."
        yield Finding("classes", "warning", cause, "look for a mistyped label, or a row of totals.")


def _no_validation(splits: DataSplits) -> Iterator[Finding]:
    if not len(splits.val):
        yield Finding(
            "split", "warning", "there is too little data for a validation split.", "add data, or pass --val."
        )


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5:,} more" if len(listed) > 5 else "")
