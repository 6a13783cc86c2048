"""Hides from the reader of conversations what releases did not read, so that their runs resume on the same tokens."""

from collections.abc import Collection, Generator
from dataclasses import replace
from typing import Any

from kiln.data.loading.source import Unreadable
from kiln.data.tables.cells import as_text
from kiln.data.tables.chat.conversation import holds_exchanges, holds_messages, is_message, parsed, without_nulls
from kiln.data.tables.grid import Grid, Record
from kiln.data.tables.header import find_header
from kiln.data.tables.json_records import LateKeys
from kiln.data.tables.layout import Layout
from kiln.data.tables.names import CHAT, fold

_COLUMNS = {
    *(name for role in ("messages", "history", "prompt", "options") for name in CHAT[role]),
    *(name for name in CHAT["answer"] if name != "generation"),
    *("text", "context", "chosen", "chosenresponse", "responsechosen"),
    *("rejected", "rejectedresponse", "responserejected"),
}
_STRINGS = ("name", "tool_call_id", "reasoning_content", "thinking", "reasoning")
_BAD = {"role": "unreadable"}


def with_released_chats(layout: Layout) -> Layout:
    """For a layout with `chat`."""

    def wrap(grid: Grid) -> Grid:
        return _ReleasedChats(layout.wrap_grid(grid) if layout.wrap_grid else grid, layout)

    return replace(layout, wrap_grid=wrap, wrapped_as=f"{layout.wrapped_as} and released chats")


class _ReleasedChats:
    def __init__(self, grid: Grid, layout: Layout) -> None:
        self._grid, self.name, self.splits_text, self.lists = grid, grid.name, grid.splits_text, grid.lists
        self._titles = find_header(grid, layout).names if grid.sample else []
        folded = list(map(fold, self._titles))
        firsts = {next((name for name in CHAT[role] if name in folded), "") for role in ("system", "tools")}
        known = _COLUMNS | firsts | layout.column_names()
        self._renamed = [title if fold(title) in known else f"{title} (not read)" for title in self._titles]
        self._tools = [at for at, name in enumerate(folded) if name in CHAT["tools"]]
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
        turns.append(_turn(item, turns[-1] if turns else {}) if is_message(item) else _BAD)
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
    return turn | ({"tool_calls": _calls(calls)} if calls else {})


def _calls(cell: object) -> list[object]:
    """Nulls were kept only within text."""
    value, calls = parsed(cell), list[object]()
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if isinstance(function, dict):
            arguments = without_nulls(function.get("arguments")) if value is cell else function.get("arguments")
            call = {"id": call.get("id"), "name": function.get("name"), "arguments": arguments}
        calls.append(call)
    return calls
