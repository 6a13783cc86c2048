"""Reads a stored run's data as the release that began it did. Imports no torch.

Format 1 spans two releases, 31232fc and ae2cd7a, and does not say which of them began a run.
"""

import os
import re
from collections.abc import Collection, Generator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from kiln.data.discovery import children_of, has_nested_images, is_table, join_shards
from kiln.data.indexing import IndexedData, layout_of
from kiln.data.sampler import Unreadable
from kiln.data.sources import data_of, local_path
from kiln.data.spec import DataSpec, Kind, SourceSpec
from kiln.data.tables import open_table
from kiln.data.tables.cells import CHAT_NAMES, Column, as_text, fold
from kiln.data.tables.conversation import holds_exchanges, holds_messages, is_message, parsed, without_nulls
from kiln.data.tables.layout import Grid, Layout, Record, find_header
from kiln.data.tables.tabular import ColumnSelector
from kiln.data.tables.text_formats import LateKeys
from kiln.data.tokens import Counted, count_text
from kiln.errors import InputError
from kiln.run_files import DATA_SPEC, EVENTS, IDENTITY, read_json
from kiln.settings import Settings
from kiln.settings.specs import CHAT, CLASSIFICATION
from kiln.settings.value_types import Mixture

_ENCODINGS = ("cp1252", "gb18030", "cp950", "cp932", "cp949", "cp1251", "cp1253", "cp1255", "cp1256")
"""Those that format 1 guessed among."""
_FIRST_EVENTS = 2000
_TRAIN, _HELD_OUT = "train|training", ("val|valid|validation", "dev|eval", "test|testing")


def stored_spec(folder: Path, settings: Settings) -> DataSpec | None:
    """How a run reads its data. Format 1 does not say, so its rules are applied to the data of `settings`."""
    identity = read_json(folder / IDENTITY)
    spec = DataSpec.from_json(identity[DATA_SPEC]) if DATA_SPEC in identity else _format1(folder, identity, settings)
    return replace(spec, migrate_layout=with_released_chats) if spec and not spec.checks_rendering else spec


def _format1(folder: Path, identity: dict[str, Any], settings: Settings) -> DataSpec | None:
    if not (facts := identity.get("facts")) or not settings.data or isinstance(settings.data, Mixture):
        return None
    encodings = (settings.encoding,) if settings.encoding else _printed_encodings(folder) or _ENCODINGS
    if not (data := local_path(settings.data, settings, encodings)).exists() and "*" not in data.name:
        return None
    spec = DataSpec(
        kind=_kind(facts, settings, encodings),
        encodings=encodings,
        skips_totals=False,
        objective=facts.get("--objective") or CLASSIFICATION,
        joins_chats="conversations as plain text" in facts,
        separates_splits=False,
        merges_label_case=False,
        separates_documents="attention within each document" in facts,
        checks_rendering=False,
        bit_depth=facts.get("the bit depth", 16),
        flip=facts.get("--flip"),
        max_length=facts.get("--max-length"),
    )
    spec = replace(spec, sources=(_splits(data, spec.kind, in_subfolder="splits in a subfolder" in facts),))
    if spec.kind != "text" or spec.objective in CHAT or spec.joins_chats:
        return spec
    return _with_columns(spec, settings, facts)


def _printed_encodings(folder: Path) -> tuple[str, ...]:
    """The second release has them in the event that describes the data."""
    with suppress(OSError), (folder / EVENTS).open(errors="replace") as lines:
        for line in islice(lines, _FIRST_EVENTS):
            if found := re.search(r'"encoding": ?"([^,"]+)', line):
                return tuple(name for name in _ENCODINGS if name in found[1])
    return ()


def _kind(facts: dict[str, Any], settings: Settings, encodings: tuple[str, ...]) -> Kind:
    if facts.get("--max-length"):
        return "text"
    if settings.images or settings.image_column:
        return "image table"
    with suppress(InputError):
        found = data_of(settings, DataSpec(encodings=encodings))
        return "images" if "images" in found.detected else found.kind  # a metadata file was not read
    return "images"


def _splits(data: Path, kind: Kind | None, *, in_subfolder: bool) -> SourceSpec:
    """With no split named train, everything was trained on. With no validation split, the test split stood in."""
    if not data.is_dir():
        twin = re.sub(r"(?i)train(ing)?", "test", data.name).lower()
        tests = [path for path in data.parent.glob("*.*") if path.name.lower() == twin and _named(_TRAIN, [data])]
        return SourceSpec(test=os.path.relpath(tests[0], data) if len(tests) == 1 else None)
    folder = data
    if in_subfolder:
        inside = [path for child in children_of(data) if child.is_dir() for path in children_of(child)]
        shards = (path for path in _named(_TRAIN, inside) if is_table(path) and path.suffix.lower() != ".txt")
        folder = next((shard.parent for shard in shards), data)
    is_table_of_images, children = kind == "image table", children_of(folder)
    folders = [child for child in children if child.is_dir() and not is_table_of_images]
    files = list(filter(is_table, children)) if is_table_of_images or not has_nested_images(folder) else []
    for paths in (folders, join_shards(files)):
        trains, tests = _named(_TRAIN, paths), _named(_HELD_OUT[-1], paths)
        held_out = [path for names in _HELD_OUT for path in _named(names, paths)]
        is_plain_file = paths is not folders and any(re.fullmatch(_TRAIN, path.stem.lower()) for path in trains)
        if trains and (held_out or is_plain_file or len(paths) == 1):
            val = os.path.relpath(held_out[0], data) if held_out else None
            test = os.path.relpath(tests[0], data) if len(tests) == 1 else None
            return SourceSpec(train=os.path.relpath(trains[0], data), val=val, test=test)
    return SourceSpec(train=os.path.relpath(files[0] if is_table_of_images and len(files) == 1 else folder, data))


def _named(names: str, paths: list[Path]) -> list[Path]:
    pattern = re.compile(rf"({names})(\.md)?|(.+[-_.])?({names})([-_.].+)?\.(?!md$)\w+", re.IGNORECASE)
    return [path for path in paths if pattern.fullmatch(path.name)]


class _SecondRelease(ColumnSelector):
    def split_in(self, columns: list[Column]) -> None:
        """A column of splits was like any other."""


class _FirstRelease(_SecondRelease):
    """It took the longest of several texts, and a column of folds or genres over a score."""

    def text_among(self, likely: list[Column], prose: list[Column], usable: list[Column]) -> Column:
        most = max((each.words for each in prose), default=0)
        return self._only("text", [each for each in likely if each.words >= min(3, most / 2)] or usable) or usable[0]

    def with_scores(self, found: list[Column], numbers: list[Column]) -> list[Column]:
        return found


def _with_columns(spec: DataSpec, settings: Settings, facts: dict[str, Any]) -> DataSpec:
    """Where there are several ways to have read the table, the digest of the training data tells which it was."""
    found, layout = data_of(settings, spec), layout_of(settings)
    layout = layout if "text pairs" in facts or settings.pair_column else replace(layout, pairs=False)
    specs: list[DataSpec] = []
    for rules in (_SecondRelease, _FirstRelease):
        for encoding in spec.encodings:
            with suppress(InputError):
                table = open_table(found.train, replace(layout, selector=rules, usual_encodings=(encoding,)))
                is_guessed = table.describe().get("encoding") == encoding
                each = replace(spec, sources=(replace(spec.sources[0], columns=table.columns()),))
                each = replace(each, encodings=(encoding,)) if is_guessed else each
                specs += [] if each in specs else [each]
                if not is_guessed:
                    break
    for each in specs if specs[1:] else ():
        with suppress(InputError):
            data = IndexedData[Counted](found, spec.objective, spec=each)
            data.open_tables(layout)
            data.index_tables(lambda table: Counted(count_text(table)))
            splits = data.splits(settings)
            if splits.digest(splits.train) == facts.get("training data"):
                return each
    return specs[0] if specs else spec


_CHAT_COLUMNS = {
    *(name for role in ("messages", "history", "prompt", "options") for name in CHAT_NAMES[role]),
    *(name for name in CHAT_NAMES["answer"] if name != "generation"),
    *("text", "context", "chosen", "chosenresponse", "responsechosen"),
    *("rejected", "rejectedresponse", "responserejected"),
}
_STRINGS = ("name", "tool_call_id", "reasoning_content", "thinking", "reasoning")
_BAD = {"role": "unreadable"}


def with_released_chats(layout: Layout) -> Layout:
    """Hides from the reader of conversations what format 1 did not read."""
    if not layout.chat:
        return layout
    return replace(layout, wrap_grid=lambda grid: _ReleasedChats(grid, layout), is_wrapped=True)


class _ReleasedChats:
    def __init__(self, grid: Grid, layout: Layout) -> None:
        self._grid, self.name, self.splits_text, self.lists = grid, grid.name, grid.splits_text, grid.lists
        self._titles = find_header(grid, layout).names if grid.sample else []
        folded = list(map(fold, self._titles))
        firsts = {next((name for name in CHAT_NAMES[role] if name in folded), "") for role in ("system", "tools")}
        known = _CHAT_COLUMNS | firsts | layout.column_names()
        self._renamed = [title if fold(title) in known else f"{title} (not read)" for title in self._titles]
        self._tools = [at for at, name in enumerate(folded) if name in CHAT_NAMES["tools"]]
        self.keys = grid.keys and self._renamed
        self.sample = [(number, self._renamed if cells == self._titles else cells) for number, cells in grid.sample]

    @property
    def facts(self) -> dict[str, str]:
        return self._grid.facts

    def records(self, wanted: Collection[int]) -> Generator[Record | Unreadable]:
        for record in self._grid.records(wanted):
            if isinstance(record, Unreadable):
                yield record
            elif list(map(as_text, record[1])) != self._titles:
                cells = [cell for cell in record[1] if not isinstance(cell, LateKeys)]
                yield record[0], [_tools(cell) if at in self._tools else _turns(cell) for at, cell in enumerate(cells)]


def _tools(cell: object) -> object:
    tools = parsed(cell)
    return without_nulls(list(map(parsed, tools)) if isinstance(tools, list) else tools)


def _turns(cell: object) -> object:
    if not holds_messages(cell):
        return [_BAD] if isinstance(cell, list) and holds_exchanges(cell) else cell
    items, turns = parsed(cell), list[dict[str, Any]]()
    for item in items if isinstance(items, list) else [items]:
        turns.append(_turn(item, turns[-1] if turns else {}) if isinstance(item, dict) and is_message(item) else _BAD)
    return turns


def _turn(item: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    role = str(item.get("role") or item.get("from")).strip().lower()
    content = next((item[key] for key in ("content", "value", "text") if item.get(key) is not None), "")
    if role in ("function_call", "tool_call"):
        follows_answer = before.get("role") in ("assistant", "gpt", "chatgpt", "bot", "model", role)
        return {"role": role, "content": _calls(content), "weight": before.get("weight", 1) if follows_answer else 1}
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    is_result = role in ("tool", "observation", "function", "function_response", "tool_response", "ipython")
    if isinstance(content, list | dict) and not is_result:
        return _BAD
    turn = {"role": role, "content": content, "weight": int(item.get("weight") != 0)}
    calls = item.get("tool_calls") or item.get("function_call")
    turn |= {key: item[key] for key in _STRINGS if isinstance(item.get(key), str)}
    turn |= {"reasoning_content": turn["reasoning"]} if "reasoning" in turn else {}
    return turn | ({"tool_calls": _calls(calls)} if calls else {})


def _calls(cell: object) -> list[object]:
    """Nulls were kept only within text."""
    value, calls = parsed(cell), list[object]()
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if isinstance(call, dict) and isinstance(function, dict):
            arguments = without_nulls(function.get("arguments")) if value is cell else function.get("arguments")
            call = {"id": call.get("id"), "name": function.get("name"), "arguments": arguments}
        calls.append(call)
    return calls
