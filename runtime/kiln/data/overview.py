"""The dataset summary that `train`, `kiln data` and the report show. Imports no torch."""

from collections.abc import Iterable, Sequence
from typing import Any

from kiln.data.index import DatasetIndex
from kiln.data.indexing import IndexedData
from kiln.data.splits import DataSplits
from kiln.settings.address import DataSource
from kiln.settings.objectives import MULTI_LABEL, REGRESSION
from kiln.utils.encoding import UNICODE

_MAX_LISTED = 8


def overview_of(data: IndexedData[Any], splits: DataSplits, *, has_encoding: bool) -> dict[str, str]:
    """`has_encoding` is whether --encoding was set."""
    held = "the rows that are marked so" if "val" in splits.marked else "held out of the training data"
    held = files_of(data, "val") if "val" in data.indexes else held
    rows = {"training data": files_of(data, "train"), "validation data": held} | test_row(data, splits)
    rows |= {"images": data.found.shown(data.found.images)} if data.found.images else {}
    rows |= objective_rows(data, splits)
    if splits.classes and splits.objective != REGRESSION:
        counts = zip(splits.classes, splits.counts(splits.train), splits.counts(splits.val), strict=True)
        rows["classes (train + val)"] = some(f"{name!r} {train:,} + {val:,}" for name, train, val in counts)
    rows |= reading_of([index.samples for index in data.indexes.values()], has_encoding=has_encoding)
    rows |= {"unused files": some(map(data.found.shown, unused))} if (unused := unused_files(data)) else {}
    return rows | ({"skipped": f"{splits.skipped:,} unreadable"} if splits.skipped else {})


def test_row(data: IndexedData[Any], splits: DataSplits) -> dict[str, str]:
    rows = {"test data": f"none that can be scored: {data.why_no_test}"} if data.why_no_test else {}
    if splits.test:
        place, count = "the rows that are marked so", f"{len(splits.test):,} samples"
        if index := data.indexes.get("test"):
            place = files_of(data, "test")
            count += f" and {index.samples.skipped:,} unreadable" if index.samples.skipped else ""
        rows = {"test data": f"{place}: {count}, scored once at the end"}
    return rows | ({"overlap": "; ".join(splits.dropped)} if splits.dropped else {})


def objective_rows(data: IndexedData[Any], splits: DataSplits) -> dict[str, str]:
    rows, labels = (
        {"objective": "; ".join(filter(None, [f"{splits.objective}: {data.reason}", data.alternative]))},
        splits.train.labels,
    )
    if splits.objective == REGRESSION:
        rows["labels"] = f"from {labels.min():g} to {labels.max():g}, mean {labels.mean():.4g}, std {labels.std():.4g}"
    elif splits.objective == MULTI_LABEL:
        sizes = labels.sum(1)
        rows["labels"] = f"{sizes.mean():.2f} per sample; {int((sizes == 0).sum()):,} training samples have none"
    return rows


def reading_of(indexes: Sequence[DatasetIndex], *, has_encoding: bool) -> dict[str, str]:
    """How the files were parsed, with every variant if they differ. `has_encoding` is whether --encoding was set."""
    facts: dict[str, dict[str, None]] = {}
    for index in indexes:
        for name, values in index.read_as.items():
            facts.setdefault(name, {}).update(dict.fromkeys(values))
    rows = {name: some(values, " | ") for name, values in facts.items()}
    if not has_encoding and set(facts.get("encoding", ())) - {"ascii", *UNICODE}:
        text = next((index.not_ascii for index in indexes if index.not_ascii), None)
        rows["encoding"] += ", a guess" + (f" that gives {text!r}" if text else "") + "; --encoding overrides it"
    return rows


def unused_files(data: IndexedData[Any]) -> list[str]:
    dropped = [path for name, path in data.found.splits().items() if name not in data.indexes]
    holders = data.tables.values() if data.tables else data.indexes.values()
    return list(map(str, [*data.found.unused, *dropped, *(path for holder in holders for path in holder.unused)]))


def files_of(data: IndexedData[Any], split: str) -> str:
    place, table = data.found.splits()[split], data.tables.get(split)
    sources = [found.source._replace(place=found.train) for found in data.sources()]
    if split == "train" and sources != [DataSource(place)]:
        return data.found.shown(", ".join(map(str, sources)))
    if table and (place.is_dir() or table.files[1:]):
        names = (str(file.relative_to(place if place.is_dir() else place.parent)) for file in table.files)
        return f"{data.found.shown(place)}: {some(names)}"
    return data.found.shown(place)


def some(names: Iterable[str], between: str = ", ") -> str:
    listed = list(names)
    rest = f" and {len(listed) - _MAX_LISTED:,} more" if len(listed) > _MAX_LISTED else ""
    return between.join(listed[:_MAX_LISTED]) + rest
