"""What the data holds and what is left out of it, as `train`, `kiln data` and the report show it. Imports no torch."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from kiln.data.discovery import DataPaths
from kiln.data.index import DatasetIndex
from kiln.data.splits import DataSplits
from kiln.data.tables import Table
from kiln.utils.encoding import UNICODE

_MOST_NAMED = 8


def overview_of(selection: DataSplits, places: Sequence[str], reading: dict[str, str]) -> dict[str, str]:
    """`places` has where the training data is, and then any validation data."""
    rows = {"training data": places[0], "validation data": places[1] if places[1:] else "held out of the training data"}
    if selection.classes:
        counts = zip(selection.classes, selection.counts(selection.train), selection.counts(selection.val), strict=True)
        rows["classes (train + val)"] = some(f"{name!r} {train:,} + {val:,}" for name, train, val in counts)
    return rows | reading | ({"skipped": f"{selection.skipped:,} unreadable"} if selection.skipped else {})


def reading_of(censuses: Sequence[DatasetIndex], *, has_encoding: bool) -> dict[str, str]:
    """Where the files differ, each way is named. `has_encoding` is whether the user gave one."""
    facts: dict[str, dict[str, None]] = {}
    for census in censuses:
        for name, values in census.read_as.items():
            facts.setdefault(name, {}).update(dict.fromkeys(values))
    rows = {name: some(values, " | ") for name, values in facts.items()}
    if not has_encoding and set(facts.get("encoding", ())) - {"ascii", *UNICODE}:
        text = next((census.not_ascii for census in censuses if census.not_ascii), None)
        rows["encoding"] += ", a guess" + (f" that gives {text!r}" if text else "") + "; --encoding names another"
    return rows


def unused_files(found: DataPaths, inside: Iterable[str | Path], *, has_val: bool) -> list[str]:
    """`inside` are those within the splits."""
    return list(map(str, [*found.unused, *([] if has_val or not found.val else [found.val]), *inside]))


def files_of(place: Path, table: Table) -> str:
    return f"{place}: {some(str(file.relative_to(place)) for file in table.files)}" if place.is_dir() else str(place)


def some(names: Iterable[str], between: str = ", ") -> str:
    listed = list(names)
    rest = f" and {len(listed) - _MOST_NAMED:,} more" if len(listed) > _MOST_NAMED else ""
    return between.join(listed[:_MOST_NAMED]) + rest
