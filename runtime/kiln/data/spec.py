"""What was inferred about a run's data. It is stored with the run, so that a resume infers nothing."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from kiln.errors import InputError

Kind = Literal["images", "image table", "text"]
SPLITS = ("train", "val", "test")

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_A-Za-z\d]+")
_FILLER = r"(data)?sets?|data|splits?|images|imgs"
_SPLIT_WORDS = {
    split: re.compile(rf"({words})({_FILLER})?")
    for split, words in {
        "train": "train|training|trainval|训练集?",
        "test": "test|testing|holdout|heldout|测试集?",
        "val": "val|valid|validation|dev|eval|验证集?",
    }.items()
}


def parse_split_name(name: str) -> tuple[str | None, str]:
    """The split that a word of the name stands for, and the other words that say anything.

    `PublicTest` gives ("test", "public"), `training_set` ("train", ""), and `contest` (None, "contest").
    """
    words = [word.lower() for word in _WORDS.findall(name)]
    for split, pattern in _SPLIT_WORDS.items():
        if any(map(pattern.fullmatch, words)):
            return split, " ".join(
                word for word in words if not (pattern.fullmatch(word) or re.fullmatch(_FILLER, word))
            )
    return None, " ".join(words)


@dataclass(frozen=True, kw_only=True)
class Columns:
    """By name, or by number in a table with no header."""

    text: str | None = None
    pair: str | None = None
    labels: tuple[str, ...] = ()
    spaced_labels: bool | None = None


@dataclass(frozen=True, kw_only=True)
class SourceSpec:
    """One --data. The paths are relative to it."""

    train: str = "."
    val: str | None = None
    test: str | None = None
    images: str | None = None
    excluded: tuple[str, ...] = ()
    """What lies within `train`, and is not trained on."""
    columns: Columns | None = None


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """The defaults are those of a new run, which has everything still to infer."""

    kind: Kind | None = None
    sources: tuple[SourceSpec, ...] = ()
    objective: str | None = None
    joins_chats: bool | None = None
    """Whether causal-lm reads each conversation as one document, and not one of the columns."""
    encodings: tuple[str, ...] = ()
    """Those of the files and of a zip file's names, other than Unicode."""
    skips_totals: bool = True
    separates_splits: bool = True
    """Whether shared samples, shared prompts and rows that are marked as held out are kept out of training."""
    merges_label_case: bool = True
    """Whether labels that differ only in letter case are one class."""
    bit_depth: Any = None
    """Of 16-bit images, as `bits_in_use` gives it."""
    flip: bool | None = None
    """Stands in for --flip, if that is not given."""
    separates_documents: bool = True
    """Whether attention stays within each document."""
    checks_rendering: bool = True
    """Whether a conversation is rewritten, or skipped, if its chat template would lose a part of it."""
    checks_base_model: bool = True
    """Whether the base model's digest is recorded, and its router loss and unseen end-of-turn token are trained."""
    max_length: int | None = None
    """Of conversations, in tokens, where --max-length is not given."""
    migrate_layout: Callable[[Any], Any] = field(default=lambda layout: layout, compare=False, repr=False)
    """Makes a table read as an earlier release read it. It is not stored, since it follows from the rest."""

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if not callable(value)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataSpec":
        if unknown := stored.keys() - {each.name for each in fields(cls)}:
            raise InputError(f"a newer version read this run's data, with {min(unknown)}.", "use a newer image.")

        def tuples(values: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

        sources = []
        for each in map(tuples, stored["sources"]):
            columns = each.pop("columns")
            sources.append(SourceSpec(**each, columns=Columns(**tuples(columns)) if columns else None))
        return cls(**tuples(stored | {"sources": sources}))
