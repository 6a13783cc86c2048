"""A conversation in the form that chat templates take, from the cells that datasets hold."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any

from kiln.data.tables.cells import as_text

Message = dict[str, Any]
"""`role` and `content`, and perhaps `tool_calls`, `reasoning_content` and `weight`."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_CONTENT = ("content", "value", "text")
REASONING = ("reasoning_content", "thinking")
_KEPT = ("name", "tool_call_id", *REASONING)


class Malformed(Exception):
    """Its text completes the sentence "skipped FILE:ROW: …"."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """Of a preference, the prompt and the chosen answer."""
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """For the chat template, such as `enable_thinking`."""
    rejected: list[Message] | None = None
    """The prompt and the rejected answer."""
    prompt_length: int = 0
    """Of a preference, how many messages the prompt has."""

    @cached_property
    def as_json(self) -> str:
        parts = [self.messages, self.tools, self.options, self.rejected]
        return json.dumps(parts, ensure_ascii=False, sort_keys=True, default=str)

    def prompt(self) -> "Conversation":
        """All before the last answer."""
        roles = [message["role"] for message in self.messages]
        end = max((at + 1 for at, role in enumerate(roles) if role != "assistant"), default=0)
        return Conversation(self.messages[:end], self.tools, self.options)

    def question(self) -> str:
        return next((message["content"] for message in reversed(self.messages) if message["role"] == "user"), "")

    def as_document(self) -> str:
        return "\n\n".join(filter(None, (message["content"] for message in self.messages)))


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return len(list(takewhile(lambda both: both[0] == both[1], zip(one, other, strict=False))))


def parsed(cell: object) -> object:
    """A list or an object that is stored as text: as JSON, or as pandas writes it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return parse(cell.strip())
    return cell


def _python_literal(text: str) -> object:
    """NumPy puts a line break between the items of an array, and no comma."""
    return ast.literal_eval(text.replace("}\n {", "}, {"))


def is_message(item: object) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item)


def holds_messages(cell: object) -> bool:
    """A text may be JSON that happens to have a key such as `from`."""
    value = parsed(cell)
    first: Any = value[0] if isinstance(value, list) and value else value
    if not is_message(first) or not isinstance(cell, str):
        return is_message(first)
    return _role_of(first) is not None and any(key in first for key in (*_CONTENT, "tool_calls"))


def ends_with_answer(cell: object) -> bool:
    value = parsed(cell)
    return isinstance(value, list) and any(is_message(last) and _role_of(last) == "assistant" for last in value[-1:])


def text_in(cell: object) -> str:
    """Its indentation is kept. One space before it is that of a typed CSV."""
    if not isinstance(cell, str) or not as_text(cell):
        return as_text(cell)
    return re.sub(r"^ (?=\S)", "", cell.replace("\r\n", "\n").replace("\0", "")).rstrip()


def _role_of(item: Message) -> str | None:
    return _ROLES.get(str(item.get("role") or item.get("from")).strip().lower())


def messages_in(cell: object, role: str, column: str) -> list[Message]:
    """A cell of plain text is one message of this role."""
    if holds_messages(cell):
        return listed_messages(cell, column)
    if isinstance(cell, list | dict) and cell:
        raise Malformed(f"its {column} is a list or an object, but not of messages")
    return [{"role": role, "content": text}] if (text := text_in(cell)) else []


def listed_messages(cell: object, column: str) -> list[Message]:
    value = parsed(cell)
    if not isinstance(value, list | dict) or not value:
        raise Malformed(f"its {column} is {'not a list of messages' if as_text(value) else 'empty'}")
    messages: list[Message] = []
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        message = _message(item, f"message {number} of its {column}")
        if message.get("tool_calls") and "tool_calls" not in item and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def history_in(cell: object) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a question and an answer."""
    turns = parsed(cell) if isinstance(cell, list) or as_text(cell) else []
    if holds_messages(turns):
        return listed_messages(turns, "history")
    if not isinstance(turns, list) or not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        raise Malformed("its history is not a list of [question, answer] pairs")
    pairs = (zip(("user", "assistant"), turn, strict=True) for turn in turns)
    return [{"role": role, "content": text_in(text)} for pair in pairs for role, text in pair]


def tools_in(cell: object) -> list[Any] | None:
    tools = parsed(cell)
    if not isinstance(tools, list | dict) and not as_text(tools):
        return None
    listed = [_without_nulls(parsed(tool)) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in listed):
        raise Malformed("its tools are not a list of JSON objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed] or None


def _message(item: object, place: str) -> Message:
    if not isinstance(item, dict) or not is_message(item):
        raise Malformed(f"{place} has no role")
    written = item.get("role") or item.get("from")
    if not (role := _role_of(item)):
        raise Malformed(f"{place} has the role {written!r}, not system, user, assistant or tool")
    content = next((item[key] for key in _CONTENT if item.get(key) is not None), None)
    if role == "call":
        return {"role": "assistant", "content": "", "tool_calls": _calls(content, place)}
    message: Message = {"role": role, "content": _text_of(content, role, place)}
    message |= {key: item[key] for key in _KEPT if isinstance(item.get(key), str)}
    if isinstance(item.get("reasoning"), str):
        message |= {"reasoning": item["reasoning"], "reasoning_content": item["reasoning"]}
    if calls := item.get("tool_calls") or item.get("function_call"):
        message["tool_calls"] = _calls(calls, place)
    return message | ({"weight": 0} if item.get("weight") == 0 and role == "assistant" else {})


def _text_of(content: object, role: str, place: str) -> str:
    parts: list[Any] = content if isinstance(content, list) else [None]
    if all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        return "".join(str(part.get("text") or "") for part in parts)
    if not isinstance(content, list | dict):
        return "" if content is None else str(content).replace("\0", "")
    if role != "tool":
        raise Malformed(f"{place} holds something other than text, such as an image")
    return json.dumps(content, ensure_ascii=False, default=str)


def _calls(cell: object, place: str) -> list[Message]:
    value: Any = parsed(cell)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        arguments = parsed(function.get("arguments") or {}) if isinstance(function, dict) else None
        if not isinstance(function, dict) or not function.get("name") or not isinstance(arguments, dict):
            raise Malformed(f"{place} has a tool call that is not a JSON object with a name and arguments")
        # Parquet gives each call the arguments of all others, as nulls.
        arguments = _without_nulls(arguments) if arguments is function.get("arguments") and value is cell else arguments
        known = {"id": call["id"]} if call.get("id") else {}
        calls.append({"type": "function", **known, "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
