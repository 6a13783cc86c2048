"""The dataset index, with a label and a content hash for each sample; and the objective that its labels call for."""

import hashlib
import json
import math
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from kiln.data.sampler import Unreadable
from kiln.data.spec import SPLITS
from kiln.data.tables.cells import (
    CLASS_NAMES,
    LABEL_NAMES,
    LIST,
    QUANTITY_NAMES,
    SEPARATORS,
    TRUTHS,
    as_number,
    fold,
    is_scalar,
    split_labels,
)
from kiln.data.tables.layout import Row
from kiln.errors import InputError
from kiln.settings.specs import CLASSIFICATION, MULTI_LABEL, REGRESSION, Target, target_of

_MAX_LISTED = 1000
MAX_CLASSES, MAX_LABELS = 50_000, 5_000
"""For classification, and for multi-label."""

_FEW_DECIMALS, _MANY_DECIMALS, _FEW_INTEGERS = 5, 12, 20
"""Numbers of different values."""
_NEARLY_ALL = 0.95
_MIN_WORD = 3
_AMOUNT = re.compile(r"[-+]?[$€£¥]? ?\d[\d., ]*([%€元]|e[-+]\d+)?")


@dataclass(frozen=True, kw_only=True)
class DatasetIndex:
    classes: list[str]
    """Empty for text that has no labels. For regression, the name of the target."""
    labels: np.ndarray
    """A class number for each sample; or a row, of 0 and 1 for multi-label and of one float for regression."""
    values: np.ndarray
    """Each label as a number, or NaN."""
    keys: np.ndarray
    """Content hashes, equal for duplicate samples."""
    prompts: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.uint64))
    """For pairs and conversations, two hashes of each sample: of how it opens, and of its whole prompt."""
    marks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))
    """If the rows name their splits, each one's place in SPLITS."""
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """If a --data has a weight, that of each sample."""
    has_all_classes: bool = True
    """False if there are too many different numbers for them to be classes."""
    label_columns: tuple[str, ...] = ()
    skipped: int = 0
    unreadable: tuple[Unreadable, ...] = ()
    """The first skipped samples, for messages."""
    spellings: dict[str, list[str]] = field(default_factory=dict)
    """For each class whose label was normalized, its spellings in the files."""
    read_as: dict[str, list[str]] = field(default_factory=dict)
    not_ascii: str | None = None
    """An excerpt of the first non-ASCII text, shown so that a wrong encoding is noticed."""

    def __len__(self) -> int:
        return len(self.keys)

    def counts(self) -> dict[str, int]:
        return dict(zip(self.classes, class_counts(self.labels, len(self.classes)).tolist(), strict=False))

    def is_marked(self, split: str) -> np.ndarray:
        return self.marks == SPLITS.index(split) if len(self.marks) else np.full(len(self), split == "train")

    def without_unscorable_tests(self) -> "DatasetIndex":
        """Rows that are marked as tests may have a placeholder, such as -1, which must not become a class."""
        is_test = self.is_marked("test")
        if not is_test.any() or not self.is_marked("train").any() or not self.classes:
            return self
        tested, known = self.labels[is_test], class_counts(self.labels[~is_test], len(self.classes)) > 0
        is_placeholder = len(tested) > 1 and (tested == tested[0]).all()
        are_numbers = np.isfinite(self.values).all() and known.sum() > _MANY_DECIMALS
        if not is_placeholder and (are_numbers or known.all()):
            return self
        # They keep their place, since other arrays are numbered alike, but are in no split.
        like = np.where(is_test, is_test.argmin(), np.arange(len(self)))
        labels = self.labels[like]
        return replace(
            self,
            classes=list(compress(self.classes, known)),
            labels=labels[:, known] if labels.ndim == 2 else (np.cumsum(known, dtype=np.int32) - 1)[labels],
            values=self.values[like],
            marks=np.where(is_test, np.int8(len(SPLITS)), self.marks),
        )

    def with_case_merged(self, preferred: Sequence[str] = ()) -> "DatasetIndex":
        """`Positive` and `positive` become the spelling that is preferred, or commoner. `A` and `a` stay apart."""

        def key(name: str) -> str:
            return name.casefold().strip() if sum(map(str.isalpha, name)) >= _MIN_WORD else name

        names = {key(name): name for name in (*sorted(self.classes, key=self.counts().__getitem__), *preferred)}
        merged = [name if name in preferred else names[key(name)] for name in self.classes]
        if merged == self.classes:
            return self
        spellings: dict[str, list[str]] = {}
        for name, written in zip(merged, self.classes, strict=True):
            spellings.setdefault(name, []).extend(self.spellings.get(written) or [written])
        classes = list(spellings)
        return replace(self, classes=classes, labels=renumbered(self.labels, merged, classes), spellings=spellings)

    def save(self, folder: Path) -> None:
        arrays: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        np.savez(folder / "census.npz", **arrays)
        rest = {name: value for name, value in vars(self).items() if name not in arrays}
        (folder / "census.json").write_text(json.dumps(rest | {"unreadable": list(map(asdict, self.unreadable))}))

    @classmethod
    def load(cls, folder: Path) -> "DatasetIndex":
        rest = json.loads((folder / "census.json").read_text())
        rest["unreadable"] = tuple(Unreadable(**sample) for sample in rest["unreadable"])
        with np.load(folder / "census.npz") as arrays:
            return cls(**arrays, **rest | {"label_columns": tuple(rest["label_columns"])})


class IndexBuilder:
    """Builds a DatasetIndex one sample at a time."""

    def __init__(self, label_columns: tuple[str, ...] = ()) -> None:
        self._columns = label_columns
        self._numbers = {name: number for number, name in enumerate(label_columns) if label_columns[1:]}
        self._labels, self._sizes, self._values, self._keys = array("i"), array("H"), array("f"), array("Q")
        self._prompts, self._marks, self._weights = array("Q"), array("b"), array("f")
        self._has_lists, self._has_all_classes = False, True
        self._skipped = 0
        self._spellings: dict[tuple[str, str], None] = {}
        self._unreadable: list[Unreadable] = []

    def add(self, row: Row, key: int, prompts: tuple[int, ...] = ()) -> None:
        label = row.label
        is_list = label is not None and label.startswith(LIST)
        items = list(filter(None, label.split(LIST))) if label and is_list else [label]
        self._labels.extend(0 if item is None else self._number_of(item) for item in items)
        self._sizes.append(len(items))
        self._values.append(math.nan if label is None or is_list else as_number(label))
        self._keys.append(key)
        self._prompts.extend(prompts)
        self._marks.append(SPLITS.index(row.split))
        self._weights.append(row.weight)
        self._has_lists |= is_list

    def skip(self, sample: Unreadable) -> None:
        self._skipped += 1
        if self._skipped <= _MAX_LISTED:
            self._unreadable.append(sample)

    def build(self, *, numeric_order: bool = False) -> DatasetIndex:
        """Classes are numbered in the order of their names, whatever the order of the samples."""
        classes = list(self._numbers) if self._columns[1:] else sorted(self._numbers)
        if numeric_order and all(map(_is_number, classes)):
            classes.sort(key=lambda name: float(name.replace(",", "")))
        labels = renumbered(np.frombuffer(self._labels, np.int32), list(self._numbers), classes)
        classes, labels = self._multi_hot(classes, labels) if self._has_lists else (classes, labels)
        spellings: dict[str, list[str]] = {label: [] for label, written in self._spellings if written != label}
        for label, written in self._spellings:
            spellings.get(label, []).append(written)
        marks, weights = np.frombuffer(self._marks, np.int8), np.frombuffer(self._weights, np.float32)
        return DatasetIndex(
            prompts=np.frombuffer(self._prompts, np.uint64).reshape(-1, 2),
            marks=marks if marks.any() else marks[:0],
            weights=weights if (weights != 1).any() else weights[:0],
            spellings=spellings,
            classes=classes,
            labels=labels,
            values=np.frombuffer(self._values, np.float32),
            keys=np.frombuffer(self._keys, np.uint64),
            has_all_classes=self._has_all_classes,
            label_columns=self._columns,
            skipped=self._skipped,
            unreadable=tuple(self._unreadable),
        )

    def _number_of(self, label: str) -> int:
        if len(self._numbers) >= MAX_CLASSES and label not in self._numbers:
            if math.isnan(as_number(label)) and self._has_all_classes:
                raise too_many_classes(label)
            self._has_all_classes = False
            return 0
        self._spellings[str(label), getattr(label, "spelling", label)] = None
        return self._numbers.setdefault(str(label), len(self._numbers))

    def _multi_hot(self, classes: list[str], items: np.ndarray) -> tuple[list[str], np.ndarray]:
        sizes = np.frombuffer(self._sizes, np.uint16)
        if sizes.min() == sizes.max() > 1 and set(classes) <= TRUTHS.keys() and not self._columns[1:]:
            rows = np.array([TRUTHS[name] for name in classes], np.uint8)[items].reshape(len(sizes), -1)
            return list(map(str, range(rows.shape[1]))), rows  # the lists are rows of 0 and 1 already
        if len(classes) > MAX_LABELS:
            cause = f"the data has {len(classes):,} different labels, and the limit for multi-label is {MAX_LABELS:,}."
            raise InputError(cause, "drop the rare labels, or choose another --label-column.")
        rows = np.zeros((len(sizes), len(classes)), np.uint8)
        rows[np.repeat(np.arange(len(sizes)), sizes), items] = 1
        return classes, rows


def too_many_classes(example: str) -> InputError:
    cause = f"the data has over {MAX_CLASSES:,} different labels, such as {example!r}."
    return InputError(cause, "choose the column of labels with --label-column, or another --objective.")


def as_targets(labels: np.ndarray) -> np.ndarray:
    """In the type that their loss takes."""
    return labels.astype(np.int64 if labels.ndim == 1 else np.float32)


def class_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    """Empty for regression."""
    if labels.ndim == 1:
        return np.bincount(labels, minlength=classes)
    return np.zeros(0, np.int64) if labels.dtype.kind == "f" else labels.sum(0, np.int64)


def renumbered(labels: np.ndarray, before: list[str], after: list[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(after)}
    places = np.array([numbers[name] for name in before], np.int32)
    if labels.ndim == 1:
        return places[labels] if before else labels
    rows = np.zeros((len(labels), len(after)), labels.dtype)
    for column, place in enumerate(places):
        rows[:, place] |= labels[:, column]
    return rows


def key_of_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(re.sub(r"^([+-]?\d{1,3}),(?=\d{3}$)", r"\1", text)))
    except ValueError:
        return False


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


def with_labels_for(objective: str, index: DatasetIndex) -> DatasetIndex:
    converters = {Target.CLASS: _as_classes, Target.NUMBER: _as_numbers, Target.LABEL_SET: _as_sets}
    return converters[target](index) if (target := target_of(objective)) in converters else index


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
            and fold(index.label_columns[0]) not in CLASS_NAMES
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
    name, has_decimals = fold(index.label_columns[0]), bool((values % 1).any())
    seen = f"the labels are {len(values):,} different numbers, from {values[0]:g} to {values[-1]:g}"
    if len(values) <= (_FEW_DECIMALS if has_decimals else _FEW_INTEGERS):
        return CLASSIFICATION, seen
    if name in QUANTITY_NAMES or (has_decimals and len(values) > _MANY_DECIMALS and name not in CLASS_NAMES):
        return REGRESSION, seen
    counts_up = values[0] <= 1 and values[-1] - values[0] < 1.1 * len(values)
    may_be_classes = name in CLASS_NAMES or (counts_up and (name in LABEL_NAMES or name.isdecimal()))
    if may_be_classes and not has_decimals:
        return CLASSIFICATION, seen
    raise _unclear(index, f"{seen}, which could be classes or quantities", REGRESSION)


def _unclear(index: DatasetIndex, why: str, *others: str) -> InputError:
    cause = f"cannot infer the objective from the column {index.label_columns[0]!r}: {why}."
    return InputError(cause, f"add --objective {' or --objective '.join([*others, CLASSIFICATION])}.")
