"""A conversation in the form that chat templates take, from the cells that datasets hold."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, takewhile
from typing import Any

from kiln.data.tables.cells import TRUTHS, as_label, as_text

Message = dict[str, Any]
"""`role` and `content`, and perhaps `tool_calls`, `reasoning_content` and `weight`."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_CONTENT = ("content", "value", "text", "parts")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
REASONING = ("reasoning_content", "thinking", "reasoning")
_KEPT = ("name", "tool_call_id")
_TEXT_PARTS, _THOUGHT_PARTS = ("text", "input_text", "output_text"), ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "tool_use")
MARKS = {
    **dict.fromkeys(("weight", "sample_weight", "loss", "loss_weight", "loss_scale", "loss_mask"), True),
    **dict.fromkeys(("step_loss_mask", "train", "training", "trainable", "label"), True),
    "masked": False,
}
"""The keys that say whether a text is trained on, each with the value that means that it is."""
_READ = {"role", "from", "tool_calls", "function_call", *_CONTENT, *REASONING, *_KEPT, *MARKS}
_TELLING = re.compile(
    r"(?i)(.*_)?(loss|train|training|learn|mask|masked|weights?|labels?|ignore|skip)(_.*)?"
    r"|(.*_)?(thoughts?|think|thinking|reasoning|refusal|tools|functions|calls?|images?|audio|videos?)"
)
"""A message's key that may be a loss mark, or hold a part of what is said."""
_ASKS = ("human", "user", "query", "question", "input")
_ANSWERS = ("assistant", "bot", "gpt", "response", "answer", "output")
_DEEPEST = 100
"""Templates and pickle recurse, a few frames for each level."""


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

    def is_too_deep(self) -> bool:
        if self.as_json.count("{") + self.as_json.count("[") < _DEEPEST:
            return False
        level: list[Any] = [self.messages, self.tools, self.options, self.rejected]
        for _ in range(_DEEPEST):
            nested = (each for each in level if isinstance(each, dict | list | tuple))
            level = list(chain.from_iterable(each.values() if isinstance(each, dict) else each for each in nested))
        return bool(level)

    def prompt(self) -> "Conversation":
        """All before the last answer."""
        roles = [message["role"] for message in self.messages]
        end = max((at + 1 for at, role in enumerate(roles) if role != "assistant"), default=0)
        return Conversation(self.messages[:end], self.tools, self.options)

    def question(self) -> str:
        return next((message["content"] for message in reversed(self.messages) if message["role"] == "user"), "")

    def as_document(self, *, texts_only: bool = False) -> str:
        pieces = [json.dumps(self.tools, ensure_ascii=False, default=str)] if self.tools and not texts_only else []
        for message in self.messages:
            whole = {} if texts_only else message
            calls = (
                json.dumps(call["function"], ensure_ascii=False, default=str) for call in whole.get("tool_calls", ())
            )
            pieces += [_first(whole, REASONING), message["content"], *calls]
        return "\n\n".join(filter(None, pieces))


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


def holds_exchanges(cell: object) -> bool:
    """Firefly and ms-swift put a question and its answer into one object."""
    value = parsed(cell)
    return isinstance(value, list) and any(map(_exchange_keys, value[:1]))


def _exchange_keys(item: object) -> tuple[str, str] | None:
    if not isinstance(item, dict) or is_message(item):
        return None
    return next(((asks, answers) for asks in _ASKS if asks in item for answers in _ANSWERS if answers in item), None)


def ends_with_answer(cell: object) -> bool:
    value = parsed(cell)
    last = value[-1] if isinstance(value, list) and value else {}
    return _role_of(last) == "assistant" if is_message(last) else bool(_exchange_keys(last))


def is_filled(cell: object) -> bool:
    return bool(cell if isinstance(cell, list | dict) else as_text(cell))


def truth_of(cell: object) -> bool | None:
    """None for anything but true, false, 0 and 1."""
    return TRUTHS.get(as_label(as_text(cell)))


def is_trained(item: dict[str, Any], place: str) -> bool | None:
    """What its loss marks say, if it has any."""
    said = []
    for key in item:
        if key in MARKS and is_filled(item[key]):
            if (truth := truth_of(item[key])) is None:
                raise Malformed(f"{place} has the {key} {item[key]!r:.40}, and only 0 and 1 are supported")
            said.append(truth == MARKS[key])
    return all(said) if said else None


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
        place = f"message {number} of its {column}"
        for each in _unfolded(item):
            message, last = _message(each, place), messages[-1] if messages else {}
            # A call with a role of its own belongs to the answer before it, unless only one of them is trained on.
            is_call = _role_of(each) == "call" and last.get("role") == "assistant"
            follows_call = "tool_calls" in last and is_trained(each, place) is None
            if is_call and (follows_call or last.get("weight") == message.get("weight")):
                last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
    return messages


def _unfolded(item: Any) -> list[Any]:
    """The messages of an exchange, or of a message in which Anthropic's format has the results of tools."""
    if keys := _exchange_keys(item):
        rest = {key: each for key, each in item.items() if key not in (*keys, "system")}
        system = [{"role": "system", "content": item["system"]}] if item.get("system") else []
        asked, answered = (item[key] or "" for key in keys)
        return [*system, {"role": "user", "content": asked}, rest | {"role": "assistant", "content": answered}]
    parts = item.get("content") if isinstance(item, dict) else None
    if not isinstance(parts, list) or not (results := [part for part in parts if _kind_of(part) == "tool_result"]):
        return [item]
    tools = [{"role": "tool", "content": r.get("content") or "", "tool_call_id": r.get("tool_use_id")} for r in results]
    others = [part for part in parts if part not in results]
    return [*tools, item | {"content": others}] if others else tools


def history_in(cell: object) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a question and an answer."""
    turns = parsed(cell) if isinstance(cell, list) or as_text(cell) else []
    if holds_messages(turns) or holds_exchanges(turns):
        return listed_messages(turns, "history")
    if not isinstance(turns, list) or not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        raise Malformed("its history is not a list of [question, answer] pairs")
    pairs = (zip(("user", "assistant"), turn, strict=True) for turn in turns)
    return [{"role": role, "content": text_in(text)} for pair in pairs for role, text in pair]


def tools_in(cell: object) -> list[Any] | None:
    tools = parsed(cell)
    if not isinstance(tools, list | dict) and not as_text(tools):
        return None
    listed: list[Any] = [parsed(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in listed):
        raise Malformed("its tools are not a list of JSON objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed] or None


def _message(item: object, place: str) -> Message:
    if not isinstance(item, dict) or not is_message(item):
        raise Malformed(f"{place} has no role")
    written = item.get("role") or item.get("from")
    if not (role := _role_of(item)):
        raise Malformed(f"{place} has the role {written!r}, not system, user, assistant or tool")
    for key in item:
        if key not in _READ and _TELLING.fullmatch(str(key)) and is_filled(item[key]):
            raise Malformed(f"{place} has the key {key!r}, which is not supported")
    content, trains = _first(item, _CONTENT), is_trained(item, place)
    calls = _calls(listed, place) if (listed := item.get("tool_calls") or item.get("function_call")) else []
    if role == "call":
        role, content, calls = "assistant", "", _calls(content, place)
    if content is None and not calls and (unread := [key for key in item if key not in _READ and item[key]]):
        raise Malformed(f"{place} has no content, but the key {unread[0]!r}")
    message: Message = {"role": role, "content": ""} | {k: item[k] for k in _KEPT if isinstance(item.get(k), str)}
    message |= {"tool_calls": calls} if calls else {}
    marks = _add_parts(message, "content", content, place)
    for key in REASONING:
        if isinstance(item.get(key), str | list | dict):
            marks |= _add_parts(message, key, item[key], place) if item[key] else set()
            message.setdefault(key, "")
    if "reasoning" in message:
        message["reasoning_content"] = message.get("reasoning_content") or message["reasoning"]
    if role != "assistant":
        if truth_of(item.get("train", item.get("training"))):
            raise Malformed(f"{place} is marked to be trained on, and only the assistant's can be")
        return message
    if len(marks := {trains is not False if mark is None else mark for mark in marks or {None}}) > 1:
        raise Malformed(f"only some parts of {place} are marked to be trained on, which is not supported")
    return message if marks.pop() else message | {"weight": 0}


def _add_parts(message: Message, key: str, content: object, place: str) -> set[bool | None]:
    """Adds text to the message's `key`, and reasoning and tool calls to theirs. Returns the parts' loss marks."""
    if not isinstance(content, list | dict):
        message[key] = message.get(key, "") + ("" if content is None else str(content).replace("\0", ""))
        return {None} if content else set()
    parts: list[Any] = content if isinstance(content, list) else [content]
    is_text = isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in parts)
    if message["role"] == "tool" and not is_text:
        message[key] = json.dumps(content, ensure_ascii=False, default=str)
        return set()
    marks = set[bool | None]()
    for part in ({"text": each} if isinstance(each, str) else each for each in parts):
        if (kind := _kind_of(part)) not in (*_TEXT_PARTS, *_THOUGHT_PARTS, *_CALL_PARTS):
            raise Malformed(f"{place} holds something other than text, such as an image")
        value = _first(part, (*_CONTENT, kind))
        if kind in _CALL_PARTS:
            message["tool_calls"] = message.get("tool_calls", []) + _calls(value or part, place)
        elif isinstance(value, list | dict) or (value is None and any(part[k] for k in part if k != "type")):
            raise Malformed(f"{place} has a part whose text is not a string under the key text, value or content")
        else:
            _add_parts(message, "reasoning_content" if kind in _THOUGHT_PARTS else key, value, place)
        marks.add(is_trained(part, place))
    return marks


def _kind_of(part: object) -> str | None:
    return str(part.get("type") or ("text" if "text" in part else None)) if isinstance(part, dict) else None


def _first(item: dict[str, Any], keys: Sequence[str]) -> Any:
    """The value of the first of these keys that has one, and if possible not an empty one."""
    values = [item[key] for key in keys if item.get(key) is not None]
    return next((value for value in values if value != ""), values[0] if values else None)


def _calls(cell: object, place: str) -> list[Message]:
    value: Any = parsed(cell)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        arguments = parsed(_first(function, _ARGUMENTS) or {}) if isinstance(function, dict) else None
        if not isinstance(function, dict) or not function.get("name") or not isinstance(arguments, dict):
            raise Malformed(f"{place} has a tool call that is not a JSON object with a name and arguments")
        known = {"id": call["id"]} if call.get("id") else {}
        calls.append({"type": "function", **known, "function": {"name": function["name"], "arguments": arguments}})
    return calls


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
