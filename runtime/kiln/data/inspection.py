"""Reads all of the data as `train` would, and reports on it. Imports no torch."""

from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, Protocol

from kiln.data.index import DatasetIndex
from kiln.data.indexing import IndexedData, begin_indexing, text_layout
from kiln.data.overview import files_of, objective_rows, reading_of, test_row, unused_files
from kiln.data.quality_checks import check_data_quality
from kiln.data.splits import require_trainable
from kiln.data.staging import data_of
from kiln.data.tables import Row
from kiln.data.tables.cells import LIST
from kiln.data.text.index import count_text
from kiln.data.vision.index import index_image_data
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.applicability import applicable_to
from kiln.settings.objectives import CHAT

_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 80


class Models(Protocol):
    """What --model needs, which imports torch."""

    def is_chat_model(self, name: str) -> bool: ...

    def tokenize(self, data: IndexedData[Any], settings: Settings) -> dict[str, Any]:
        """Indexes the open tables of conversations, and reports on their tokens."""


@dataclass(frozen=True)
class Counted:
    samples: DatasetIndex


def inspect_data(settings: Settings, models: Models | None = None) -> tuple[dict[str, Any], InputError | None]:
    """The report, and the error that `train` would raise for this data, if any."""
    found = data_of(settings)
    data = begin_indexing(
        found, applicable_to(found.kind, settings), None, lambda name: bool(models and models.is_chat_model(name))
    )
    tokens: dict[str, Any] = {}
    if found.kind == "text":
        settings = replace(settings, objective=data.objective)
        data.open_tables(text_layout(found, settings))
        if models and data.objective in CHAT and (settings.model or settings.chat_template or settings.max_length):
            tokens = models.tokenize(data, applicable_to(found.kind, settings))
        else:
            data.index_tables(lambda table: Counted(count_text(table)))
    else:
        index_image_data(data, settings, decode=True)
    splits, table = data.splits(settings), data.tables.get("train")
    reading = {"files": files_of(data, "train")} if found.mixed_in or (table and table.files != (found.train,)) else {}
    reading |= reading_of([index.samples for index in data.indexes.values()], has_encoding=bool(settings.encoding))
    counts = zip(splits.counts(splits.train).tolist(), splits.counts(splits.val).tolist(), strict=True)
    rows = (row for row in (table.rows() if table else ()) if isinstance(row, Row))
    report = {
        "kind": "text" if found.kind == "text" else "images",
        "objective": splits.objective,
        "samples": len(data.labeled("train")),
        "classes": data.labeled("train").counts(),
        "skipped": splits.skipped,
        "path": found.train,
        "val_path": found.val if "val" in data.indexes else None,
        "is_marked": "val" in splits.marked,
        "test_path": found.test if "test" in data.indexes else None,
        "origins": {str(copy): origin for copy, origin in found.origins.items()},
        "read_as": table.describe() if table else {},
        "all_read_as": reading,
        "overview": objective_rows(data, splits) | test_row(data, splits) | tokens.pop("overview", {}),
        **tokens,
        "unused_files": unused_files(data),
        "examples": [_example(row) for row in islice(rows, _EXAMPLES)],
        "train_samples": len(splits.train),
        "val_samples": len(splits.val),
        "test_samples": len(splits.test or ()),
        "split": dict(zip(splits.classes, counts, strict=False)),
        "unreadable": list(map(asdict, splits.unreadable)),
        "findings": list(map(asdict, check_data_quality(splits))),
    }
    try:
        require_trainable(splits, settings.max_skipped)
    except InputError as refusal:
        return report, refusal
    return report, None


def _example(row: Row) -> str:
    if row.conversation:
        turns = (
            (turn["role"], turn["content"] or str(turn.get("tool_calls", ""))) for turn in row.conversation.messages
        )
        return ", ".join(f"{role} {text[:_EXAMPLE_CHARACTERS]!r}" for role, text in islice(turns, _EXAMPLES))
    texts = " and ".join(repr(text[:_EXAMPLE_CHARACTERS]) for text in (row.text, row.pair) if text is not None)
    if row.label is None:
        return texts
    return f"{texts} is {list(filter(None, row.label.split(LIST))) if row.label.startswith(LIST) else row.label!r}"
