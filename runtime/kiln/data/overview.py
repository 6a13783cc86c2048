"""The dataset summary that `train`, `kiln data` and the report show. Imports no torch."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from kiln.data.discovery import DataPaths
from kiln.data.index import DatasetIndex
from kiln.data.splits import DataSplits
from kiln.data.tables import Table
from kiln.utils.encoding import UNICODE

_MAX_LISTED = 8


def overview_of(splits: DataSplits, places: Sequence[str], reading: dict[str, str]) -> dict[str, str]:
    """`places` holds the location of the training data, then that of any validation data."""
    rows = {"training data": places[0], "validation data": places[1] if places[1:] else "held out of the training data"}
    if splits.classes:
        counts = zip(splits.classes, splits.counts(splits.train), splits.counts(splits.val), strict=True)
        rows["classes (train + val)"] = some(f"{name!r} {train:,} + {val:,}" for name, train, val in counts)
    return rows | reading | ({"skipped": f"{splits.skipped:,} unreadable"} if splits.skipped else {})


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


def unused_files(found: DataPaths, inside: Iterable[str | Path], *, has_val: bool) -> list[str]:
    """`inside` holds the unused files within the splits."""
    return list(map(str, [*found.unused, *([] if has_val or not found.val else [found.val]), *inside]))


def files_of(place: Path, table: Table) -> str:
    return f"{place}: {some(str(file.relative_to(place)) for file in table.files)}" if place.is_dir() else str(place)


def some(names: Iterable[str], between: str = ", ") -> str:
    listed = list(names)
    rest = f" and {len(listed) - _MAX_LISTED:,} more" if len(listed) > _MAX_LISTED else ""
    return between.join(listed[:_MAX_LISTED]) + rest
