"""What each objective takes as its labels, and which objective a dataset's labels call for. Imports no torch."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kiln.data.index import DatasetIndex, too_many_classes
from kiln.data.tables import names
from kiln.data.tables.cells import SEPARATORS, as_number, is_scalar
from kiln.data.tables.label_cells import split_labels
from kiln.errors import InputError
from kiln.settings.objectives import CLASSIFICATION, LANGUAGE_MODELING, MULTI_LABEL, REGRESSION

_FEW_DECIMALS, _MANY_DECIMALS, _FEW_INTEGERS = 5, 12, 20
"""Numbers of different values."""
_NEARLY_ALL = 0.95
_AMOUNT = re.compile(r"[-+]?[$€£¥]? ?\d[\d., ]*([%€元]|e[-+]\d+)?")


def _as_classes(index: DatasetIndex) -> DatasetIndex:
    if not index.has_all_classes:
        raise too_many_classes(index.classes[-1])
    if index.labels.ndim == 1:
        return index
    if odd := int((index.labels.sum(1) != 1).sum()):
        cause = f"{odd:,} samples have several labels or none, and classification needs one for each."
        raise InputError(cause, f"use --objective {MULTI_LABEL}.")
    return replace(index, labels=index.labels.argmax(1).astype(np.int32))


def _as_numbers(index: DatasetIndex) -> DatasetIndex:
    if not np.isfinite(index.values).all():
        cause = f"regression needs one number for each sample, and the labels are such as {index.classes[:3]}."
        raise InputError(cause, "choose one column of numbers with --label-column.")
    return replace(index, classes=[(*index.label_columns, "label")[0]], labels=index.values[:, None], spellings={})


def _as_sets(index: DatasetIndex) -> DatasetIndex:
    return (
        index if index.labels.ndim == 2 else replace(index, labels=np.eye(len(index.classes), dtype="u1")[index.labels])
    )


LABELS_FOR: dict[str, Callable[[DatasetIndex], DatasetIndex]] = {
    CLASSIFICATION: _as_classes,
    REGRESSION: _as_numbers,
    MULTI_LABEL: _as_sets,
    **dict.fromkeys(LANGUAGE_MODELING, lambda index: index),
}


def infer_objective(index: DatasetIndex) -> tuple[str, str]:
    """The objective and the reason for it. Raises if the labels could be of two kinds."""
    if index.labels.ndim == 2:
        return MULTI_LABEL, "each label is a column of 0 and 1" if index.label_columns[1:] else "the labels are lists"
    if not index.label_columns or not len(index):
        return CLASSIFICATION, "each folder is a class"
    if joined := _joined_labels(index):
        return MULTI_LABEL, f"labels such as {joined!r} are lists"
    if (share := np.isfinite(index.values).mean()) < _NEARLY_ALL:
        amounts = [name for name in index.classes if _AMOUNT.fullmatch(name)]
        if (
            len(amounts) > max(_FEW_INTEGERS, 0.9 * len(index.classes))
            and names.fold(index.label_columns[0]) not in names.CLASS
        ):
            odd = next(name for name in index.classes if math.isnan(as_number(name)))
            cause = f"the labels look like numbers, but {1 - share:.0%} of them are such as {odd!r}."
            fix = (
                "for regression, write them with no units or thousands separators, and remove the rows that have none; "
            )
            raise InputError(cause, f"{fix}otherwise add --objective {CLASSIFICATION}.")
        return CLASSIFICATION, "the labels are names"
    return _for_numbers(index)


def _joined_labels(index: DatasetIndex) -> str | None:
    """A label that is made of several others."""
    classes = set(index.classes)
    if all(name[0] + name[-1] in ("[]", "{}") for name in classes) and any(split_labels(name)[1:] for name in classes):
        return index.classes[0]
    joined = {name: split_labels(name) for name in index.classes if SEPARATORS.search(name) and not is_scalar(name)}
    if found := next((name for name, parts in joined.items() if parts[1:] and classes.issuperset(parts)), None):
        return found
    uses = Counter(part for name in index.classes for part in joined.get(name, [name]))
    recurring = [name for name, parts in joined.items() if parts[1:] and min(uses[part] for part in parts) > 1]
    words = {name: name.split() for name in index.classes if " " in name and name not in joined}
    spaced = [name for name, parts in words.items() if classes.issuperset(parts)]
    if len(words) > _FEW_INTEGERS and len(words) > 2 * len({word for parts in words.values() for word in parts}):
        spaced = list(words)
    # A spreadsheet's 3,7 may be a decimal.
    decimals = [written for each in index.spellings.values() for written in each if "," in written]
    if decimals and all(classes.issuperset(each.split(",")) for each in decimals):
        raise _unclear(
            index, f"a label such as {decimals[0]!r} could be a decimal or two labels", REGRESSION, MULTI_LABEL
        )
    if unclear := (recurring if 2 * len(recurring) > len(joined) else []) or spaced:
        raise _unclear(index, f"a label such as {unclear[0]!r} could be one label or several", MULTI_LABEL)
    return None


def _for_numbers(index: DatasetIndex) -> tuple[str, str]:
    values = np.unique(index.values[np.isfinite(index.values)])
    name, has_decimals = names.fold(index.label_columns[0]), bool((values % 1).any())
    seen = f"the labels are {len(values):,} different numbers, from {values[0]:g} to {values[-1]:g}"
    if len(values) <= (_FEW_DECIMALS if has_decimals else _FEW_INTEGERS):
        return CLASSIFICATION, seen
    if name in names.QUANTITY or (has_decimals and len(values) > _MANY_DECIMALS and name not in names.CLASS):
        return REGRESSION, seen
    counts_up = values[0] <= 1 and values[-1] - values[0] < 1.1 * len(values)
    may_be_classes = name in names.CLASS or (counts_up and (name in names.LABEL or name.isdecimal()))
    if may_be_classes and not has_decimals:
        return CLASSIFICATION, seen
    raise _unclear(index, f"{seen}, which could be classes or quantities", REGRESSION)


def _unclear(index: DatasetIndex, why: str, *others: str) -> InputError:
    cause = f"cannot infer the objective from the column {index.label_columns[0]!r}: {why}."
    return InputError(cause, f"add --objective {' or --objective '.join([*others, CLASSIFICATION])}.")
