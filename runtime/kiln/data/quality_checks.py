"""Mistakes in data that training would not show until it had been paid for. Imports no torch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from kiln.data.splits import DataSplits
from kiln.system.checks.finding import Finding

_DIFFERENT_BALANCE = 0.15
"""The share of one split's samples that would need another label to match the other split."""


def check_data_quality(selection: DataSplits) -> list[Finding]:
    rules = (
        _in_both_splits,
        _in_two_classes,
        _missing_classes,
        _different_balance,
        _classes_alike,
        _lone_samples,
        _no_validation,
    )
    return [*selection.remarks, *(finding for rule in rules for finding in rule(selection))]


def _in_both_splits(selection: DataSplits) -> Iterator[Finding]:
    if count := int(np.isin(selection.val.keys, selection.train.keys).sum()):
        cause = f"{count:,} of the {len(selection.val):,} validation samples are in both splits."
        yield Finding("overlap", "warning", cause, "remove them from one, or the scores will flatter the model.")


def _in_two_classes(selection: DataSplits) -> Iterator[Finding]:
    order = np.argsort(selection.train.keys)
    keys, labels = selection.train.keys[order], selection.train.labels[order]
    if len(clashes := np.flatnonzero((keys[1:] == keys[:-1]) & (labels[1:] != labels[:-1]))):
        one, other = (selection.classes[label] for label in labels[clashes[0] : clashes[0] + 2])
        count = len(np.unique(keys[clashes]))
        cause = f"{count:,} training samples are in more than one class, such as in both {one!r} and {other!r}."
        yield Finding("classes", "warning", cause, "look for a copy or a link in the wrong class, or mend the labels.")


def _missing_classes(selection: DataSplits) -> Iterator[Finding]:
    sides = (
        (selection.train, "training", "the model cannot learn them: add samples, or correct the labels."),
        (selection.val, "validation", "the scores say nothing of them: add samples."),
    )
    for part, side, fix in sides:
        missing = [name for name, count in zip(selection.classes, selection.counts(part), strict=False) if not count]
        if missing and len(part):
            yield Finding("classes", "warning", f"classes missing from the {side} split: {_some(missing)}.", fix)


def _different_balance(selection: DataSplits) -> Iterator[Finding]:
    if not selection.classes or not len(selection.val):
        return
    train, val = (selection.counts(part) / len(part) for part in (selection.train, selection.val))
    gaps = np.abs(train - val)
    # A small split differs by chance alone.
    by_chance = np.sqrt(train * (1 - train) / len(selection.val)).sum()
    if gaps.sum() / 2 > max(_DIFFERENT_BALANCE, by_chance):
        worst = int(gaps.argmax())
        cause = (
            f"the splits have a very different label balance: {selection.classes[worst]} is "
            f"{train[worst]:.0%} of training and {val[worst]:.0%} of validation."
        )
        yield Finding("balance", "warning", cause, "if the data was cut while sorted by label, drop --val.")


def _classes_alike(selection: DataSplits) -> Iterator[Finding]:
    spellings = defaultdict(list)
    for name in selection.classes:
        spellings[name.casefold().strip()].append(name)
    if alike := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        cause = f"some classes differ only in letter case or spaces: {_some(alike)}."
        yield Finding("classes", "warning", cause, "if they are one class, spell them alike.")


def _lone_samples(selection: DataSplits) -> Iterator[Finding]:
    counts = selection.counts(selection.train) + selection.counts(selection.val)
    if lone := [name for name, count in zip(selection.classes, counts, strict=False) if count == 1]:
        cause = f"some classes have a single sample: {_some(lone)}."
        yield Finding("classes", "warning", cause, "look for a mistyped label, or a row of totals.")


def _no_validation(selection: DataSplits) -> Iterator[Finding]:
    if not len(selection.val):
        yield Finding("split", "warning", "there is too little data to hold any out.", "add data, or give --val.")


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5:,} more" if len(listed) > 5 else "")
