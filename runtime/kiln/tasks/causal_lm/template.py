"""Renders conversations with a chat template, checks that all of each is there, and rewrites what it drops."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from kiln.data.tables.conversation import REASONING, Conversation, Malformed, Message

Span = tuple[int, int]
"""Where a part of a text starts and ends."""
ANSWER = "Kiln answer"
_QUESTION: Message = {"role": "user", "content": "Kiln question"}
_SYSTEM: Message = {"role": "system", "content": "Kiln system"}
PLAIN = Conversation([_QUESTION, {"role": "assistant", "content": ANSWER}])
_CALL = {"type": "function", "function": {"name": "kiln_tool", "arguments": {"key": "Kiln argument"}}}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_WITH_TOOLS = Conversation(
    [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "Kiln result"},
        PLAIN.messages[1],
    ],
    [{"type": "function", "function": {"name": "kiln_tool", "description": "Kiln tool", "parameters": _PARAMETERS}}],
)
_MARKERS = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
NONCHARACTERS = _EDGE, _HIDDEN_T = "\ufdd0", "\ufdd1"
"""One stands at each end of an answer, and one hides a <think> tag from a template that cuts there."""
_THINK_TAG = re.compile(r"(</?)think>")
_CONSUMED = re.compile(f"</?[t{_HIDDEN_T}]hink>|/(?:no_)?think|/system_override")
"""What a template may read as an instruction, and not repeat."""
_EMPTY_BLOCK = re.compile(rf"(?:</?think>[\s{_EDGE}]*){{1,2}}(?=<{_HIDDEN_T}hink>)")
"""What a template writes for no reasoning, before a block that was hidden from it."""
_ESCAPED = re.compile(r"""[^ -~]|["'\\]""")
_CALL_TEXT, _THOUGHT, _DEFINITION = "tool call", "reasoning", "tool definition"


class Rendering(NamedTuple):
    conversation: Conversation
    """As the template was given it."""
    text: str
    spans: list[Span]
    """Those between the template's generation markers."""


class _Piece(NamedTuple):
    """A text that the rendering must have."""

    text: str
    kind: str
    """The role of its message, if it is the content."""
    message: int


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer, self.source = tokenizer, source
        # Transformers' own tracking of the markers takes quadratic time. The empty tags keep their whitespace control.
        edge = rf"{{%\1 if true %}}{{% endif %}}{_EDGE}{{% \2with %}}{{% if true %}}{{% endif \3%}}"
        self._with_edges = _MARKERS.sub(edge, source)

    def render(self, conversation: Conversation, **options: Any) -> str:
        """`options` are those of `apply_chat_template`."""
        return self._applied(conversation, self.source, **options)

    def render_marked(self, conversation: Conversation, **options: Any) -> Rendering:
        parts = self._applied(conversation, self._with_edges, **options).split(_EDGE)
        ends = list(accumulate(map(len, parts)))
        return Rendering(conversation, "".join(parts), list(zip(ends[::2], ends[1::2], strict=False)))

    def render_whole(self, conversation: Conversation, **options: Any) -> Rendering:
        """Rewrites the conversation until the text has every piece of it, or else refuses it."""
        is_prompt, tried = bool(options.get("add_generation_prompt")), set[str]()
        while True:
            rendering = self.render_marked(conversation, **options)
            if not (lost := _lost(conversation, rendering.text, is_prompt=is_prompt)):
                return rendering
            if not (kind := next((each.kind for each in lost if each.kind in _REWRITES.keys() - tried), None)):
                raise Malformed(f"the chat template leaves out the {lost[0].kind} text {lost[0].text[:40]!r}")
            tried.add(kind)
            conversation = _REWRITES[kind](conversation, {each.message for each in lost if each.kind == kind})

    def _applied(self, conversation: Conversation, source: str, **options: Any) -> str:
        messages = [{key: each for key, each in turn.items() if key != "weight"} for turn in conversation.messages]
        options = conversation.options | {"tools": conversation.tools, "chat_template": source} | options
        try:
            text = self.tokenizer.apply_chat_template(messages, **options | {"tokenize": False})
        except Exception as error:  # a template can raise anything
            raise Malformed(f"the chat template refuses it: {' '.join(str(error).split())[:200].rstrip('.')}") from None
        if _HIDDEN_T not in text:
            return text
        return _EMPTY_BLOCK.sub(lambda block: _EDGE * block[0].count(_EDGE), text).replace(_HIDDEN_T, "t")

    def adapted(self, conversation: Conversation) -> Conversation:
        """A prompt, in a form that this template renders whole."""
        return self.render_whole(self.with_known_roles(conversation), add_generation_prompt=True).conversation

    def with_known_roles(self, conversation: Conversation) -> Conversation:
        """Without a system role or tools, if this template has no place for them."""
        uses_tools = conversation.tools or any("tool_calls" in m or m["role"] == "tool" for m in conversation.messages)
        if uses_tools:
            conversation = self._for_tools(conversation)
        first, *rest = conversation.messages
        if first["role"] == "system" and not self._takes_system and rest and rest[0]["role"] == "user":
            merged = rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}
            conversation = replace(conversation, messages=[merged, *rest[1:]])
        return conversation

    def limits(self) -> list[str]:
        """What it has no place for, and what becomes of that."""
        has_system = self._takes_system and self._shows(Conversation([_SYSTEM, *PLAIN.messages]), "Kiln system")
        found = [] if has_system else ["a system message is put before the first user message"]
        if self._for_tools is _tools_as_text:
            return [*found, "any tools and tool calls are written into the messages as JSON"]
        shows_tools = self._shows(self._for_tools(_WITH_TOOLS), "Kiln tool")
        return found if shows_tools else [*found, "any tools' definitions are written into the system message"]

    @cached_property
    def _takes_system(self) -> bool:
        return self._shows(Conversation([_SYSTEM, _QUESTION]), "Kiln system", add_generation_prompt=True)

    @cached_property
    def _for_tools(self) -> Callable[[Conversation], Conversation]:
        forms = (lambda conversation: conversation, _with_call_ids)
        return next(
            (form for form in forms if self._shows(form(_WITH_TOOLS), "Kiln argument", "Kiln result")), _tools_as_text
        )

    def _shows(self, conversation: Conversation, *wanted: str, **options: Any) -> bool:
        try:
            return all(text in self.render(conversation, **options) for text in wanted)
        except Malformed:
            return False


def _lost(conversation: Conversation, text: str, *, is_prompt: bool) -> list[_Piece]:
    lost = [_Piece(each, _DEFINITION, 0) for each in _definitions(conversation) if _end_of(each, text, 0) < 0]
    return lost + list(_missing(list(enumerate(conversation.messages)), text, with_thoughts=not is_prompt))


def misplaced(rendering: Rendering) -> str | None:
    """What is wrong, unless the answers to train on lie within the spans, and the other messages outside them."""
    conversation, text, spans = rendering
    parts = [text[start:end] for start, end in pairwise([0, *chain.from_iterable(spans), len(text)])]
    answers, context = list[tuple[int, Message]](), list[tuple[int, Message]]()
    for at, message in enumerate(conversation.messages):
        (answers if message["role"] == "assistant" and message.get("weight") != 0 else context).append((at, message))
    thinks = conversation.options.get("enable_thinking") is not False
    for piece in _missing(answers, _EDGE.join(parts[1::2]), with_thoughts=thinks):
        return f"the chat template does not mark {piece.text[:40]!r} as an answer"
    for piece in _missing(context, _EDGE.join(parts[::2]), with_thoughts=False):
        return f"the chat template marks {piece.text[:40]!r} as an answer"
    return None


def _missing(messages: list[tuple[int, Message]], text: str, *, with_thoughts: bool) -> Iterator[_Piece]:
    """The turns must be there in their order, so that one does not pass for another that says the same."""
    done, systems = 0, dict[str, int]()
    for at, message in messages:
        start, leading = done, _CALL_TEXT if "tool_calls" in message else message["role"]
        for kind, piece in _pieces(message, with_thoughts=with_thoughts and message.get("weight") != 0):
            if kind == "system":  # a template may move it
                end = systems[piece] = _end_of(piece, text, max(0, systems.get(piece, 0)))
            elif (end := _end_of(piece, text, start)) > done and kind == leading:  # Gemma puts a call's text last
                done = end
            if end < 0:
                yield _Piece(piece, kind, at)


def _pieces(message: Message, *, with_thoughts: bool) -> Iterator[tuple[str, str]]:
    """Each with its kind. A template for reasoning may drop that of an answer which is only context."""
    role, content = message["role"], message["content"]
    if role == "assistant":
        thought, _, content = content.replace(_HIDDEN_T, "t").rpartition("</think>")
        if with_thoughts:
            thoughts = (thought, *(message.get(key) or "" for key in REASONING))
            yield from ((_THOUGHT, piece) for each in thoughts for piece in _fragments(each))
    yield from ((role, piece) for piece in _fragments(content))
    for call in message.get("tool_calls", ()):
        function = call["function"]
        yield from ((_CALL_TEXT, piece) for piece in _leaves([function["name"], function["arguments"]]))


def _fragments(text: str) -> list[str]:
    parts = _CONSUMED.split(text) if "/" in text or "<" in text else (text,)
    return [piece for each in parts if (piece := each.strip())]


def _leaves(value: Any) -> Iterator[str]:
    """Templates spell null, true and false in their own ways, so only the key of one is looked for."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for each in value:
            yield from _leaves(each)
    elif isinstance(value, str) or type(value) is int:
        yield from _fragments(str(value))


def _definitions(conversation: Conversation) -> Iterator[str]:
    for tool in conversation.tools or ():
        function = tool["function"] if isinstance(tool["function"], dict) else {}
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        names = list(properties) if isinstance(properties, dict) else []
        yield from _leaves([function.get("name"), function.get("description"), names])


def _end_of(piece: str, text: str, start: int) -> int:
    """Where it first ends, as it is or escaped, or -1."""
    at = text.find(piece, start)
    if 0 <= at <= start + len(piece) or not _ESCAPED.search(piece):
        return at + len(piece) if at >= 0 else -1
    in_python = repr(f"'\"{piece}")[4:-1]
    quoted = (json.dumps(piece, ensure_ascii=False), json.dumps(piece), repr(piece))
    spellings = {piece, in_python, *(each[1:-1] for each in quoted)}
    return min((at + len(each) for each in spellings if (at := text.find(each, start)) >= 0), default=-1)


def _systems_as_questions(conversation: Conversation, lost: set[int]) -> Conversation:
    """Each goes before the user's next message, or with none, after the last."""
    messages, waiting = list[Message](), list[str]()
    for at, message in enumerate(conversation.messages):
        if at in lost:
            waiting.append(message["content"])
        elif message["role"] == "user":
            messages.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        elif waiting and messages and messages[-1]["role"] == "user":
            messages[-1:] = [messages[-1] | {"content": "\n\n".join([messages[-1]["content"], *waiting])}, message]
            waiting = []
        else:
            messages.append(message)
    return conversation if waiting else replace(conversation, messages=messages)


def _thoughts_as_text(conversation: Conversation, lost: set[int]) -> Conversation:
    """In a <think> block before the answer, which the template does not recognize."""
    messages = list(conversation.messages)
    for at in lost:
        thoughts = dict.fromkeys(filter(None, (messages[at].get(key, "").strip() for key in REASONING)))
        block = "<think>\n{}\n</think>\n\n".format("\n\n".join(thoughts)) if thoughts else ""
        content = _THINK_TAG.sub(rf"\1{_HIDDEN_T}hink>", block + messages[at]["content"])
        messages[at] = {key: each for key, each in messages[at].items() if key not in REASONING} | {"content": content}
    return replace(conversation, messages=messages)


def _definitions_as_text(conversation: Conversation, lost: set[int]) -> Conversation:
    first, *rest = conversation.messages
    listed = _listed_tools(conversation)
    if first["role"] == "system":
        return replace(
            conversation, messages=[first | {"content": f"{first['content']}\n\n{listed}"}, *rest], tools=None
        )
    return replace(conversation, messages=[{"role": "system", "content": listed}, first, *rest], tools=None)


_REWRITES = {_DEFINITION: _definitions_as_text, "system": _systems_as_questions, _THOUGHT: _thoughts_as_text}


def _listed_tools(conversation: Conversation) -> str:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in conversation.tools or ())
    return f"<tools>\n{listed}\n</tools>"


def _with_call_ids(conversation: Conversation) -> Conversation:
    """Mistral's templates pair each result with its call, by an ID of nine letters and digits."""
    messages, unanswered = [], []
    for at, message in enumerate(conversation.messages):
        if "tool_calls" in message:
            calls = [call | {"id": f"c{at:04}n{number:03}"} for number, call in enumerate(message["tool_calls"])]
            message, unanswered = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            message = message | {"tool_call_id": unanswered.pop(0)}
        messages.append(message)
    return replace(conversation, messages=messages)


def _tools_as_text(conversation: Conversation) -> Conversation:
    """With the tags that Qwen and Hermes use, which vLLM can parse."""
    messages: list[Message] = []
    if conversation.tools:
        messages.append({"role": "system", "content": _listed_tools(conversation)})
    for message in conversation.messages:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
        content = "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{c}\n</tool_call>" for c in calls)]))
        role = "user" if message["role"] == "tool" else message["role"]
        content = f"<tool_response>\n{content}\n</tool_response>" if message["role"] == "tool" else content
        if messages and messages[-1]["role"] == role != "assistant":
            both = (content, messages[-1]["content"]) if role == "system" else (messages[-1]["content"], content)
            messages[-1] = {"role": role, "content": "\n\n".join(both)}
        else:
            own = {key: each for key, each in message.items() if key != "tool_calls"}
            messages.append(own | {"role": role, "content": content})
    return replace(conversation, messages=messages, tools=None)
