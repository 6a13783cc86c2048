"""The dataset index: a label and a content hash for each sample. Imports no torch."""

import hashlib
import json
import math
import re
from array import array
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from kiln.data.loading.source import Unreadable
from kiln.errors import InputError

_MAX_LISTED = 1000
MAX_CLASSES = 50_000


@dataclass(frozen=True, kw_only=True)
class DatasetIndex:
    classes: list[str]
    """Empty for text that has no labels."""
    labels: np.ndarray
    keys: np.ndarray
    """Content hashes, equal for duplicate samples."""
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
        return dict(zip(self.classes, np.bincount(self.labels, minlength=len(self.classes)).tolist(), strict=False))

    def save(self, folder: Path) -> None:
        np.savez(folder / "census.npz", labels=self.labels, keys=self.keys)
        rest = {"classes": self.classes, "skipped": self.skipped, "unreadable": list(map(asdict, self.unreadable))}
        rest |= {"spellings": self.spellings, "read_as": self.read_as, "not_ascii": self.not_ascii}
        (folder / "census.json").write_text(json.dumps(rest))

    @classmethod
    def load(cls, folder: Path) -> "DatasetIndex":
        rest = json.loads((folder / "census.json").read_text())
        rest["unreadable"] = tuple(Unreadable(**sample) for sample in rest["unreadable"])
        with np.load(folder / "census.npz") as arrays:
            return cls(**arrays, **rest)


class IndexBuilder:
    """Builds a DatasetIndex one sample at a time."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._labels, self._keys = array("i"), array("Q")
        self._skipped = 0
        self._spellings: dict[tuple[str, str], None] = {}
        self._unreadable: list[Unreadable] = []

    def add(self, label: str | None, key: int) -> None:
        if label is not None:
            self._spellings[str(label), getattr(label, "spelling", label)] = None
        self._labels.append(0 if label is None else self._numbers.setdefault(str(label), len(self._numbers)))
        self._keys.append(key)
        if len(self._numbers) > MAX_CLASSES:
            cause = f"the data has over {MAX_CLASSES:,} different labels, such as {label!r}."
            raise InputError(cause, "choose the column of class labels with --label-column.")

    def skip(self, sample: Unreadable) -> None:
        self._skipped += 1
        if self._skipped <= _MAX_LISTED:
            self._unreadable.append(sample)

    def build(self, *, numeric_order: bool = False) -> DatasetIndex:
        """Classes are numbered in the order of their names, whatever the order of the samples."""
        classes = sorted(self._numbers)
        if numeric_order and all(map(_is_number, classes)):
            classes.sort(key=lambda name: float(name.replace(",", "")))
        labels = np.frombuffer(self._labels, np.int32)
        spellings: dict[str, list[str]] = {label: [] for label, written in self._spellings if written != label}
        for label, written in self._spellings:
            spellings.get(label, []).append(written)
        return DatasetIndex(
            spellings=spellings,
            classes=classes,
            labels=renumbered(labels, list(self._numbers), classes),
            keys=np.frombuffer(self._keys, np.uint64),
            skipped=self._skipped,
            unreadable=tuple(self._unreadable),
        )


def renumbered(labels: np.ndarray, before: list[str], after: list[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(after)}
    return np.array([numbers[name] for name in before], np.int32)[labels] if before else labels


def key_of_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(re.sub(r"^([+-]?\d{1,3}),(?=\d{3}$)", r"\1", text)))
    except ValueError:
        return False
