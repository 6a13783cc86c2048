"""Renders conversations with a chat template, and rewrites what the template would drop. Imports no torch."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from kiln.data.tables.chat.conversation import Conversation, Malformed, Message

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


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer, self.source = tokenizer, source

    def render(self, conversation: Conversation, **options: Any) -> str:
        """`options` are those of `apply_chat_template`."""
        return self._applied(self.tokenizer.apply_chat_template, conversation, tokenize=False, **options)

    def render_marked(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the spans between its generation markers. `apply_chat_template` would tokenize it too."""
        (text,), (spans,) = self._applied(self._render_marked, conversation, return_assistant_tokens_mask=True)
        return text, spans

    @cached_property
    def _render_marked(self) -> Callable[..., Any]:
        from transformers.utils.chat_template_utils import render_jinja_template

        special = self.tokenizer.special_tokens_map
        return lambda messages, **options: render_jinja_template([messages], **special | options)

    def _applied(self, render: Callable[..., Any], conversation: Conversation, **options: Any) -> Any:
        messages = [{key: each for key, each in turn.items() if key != "weight"} for turn in conversation.messages]
        options = conversation.options | {"tools": conversation.tools, "chat_template": self.source} | options
        try:
            return render(messages, **options)
        except Exception as error:  # a template can raise anything
            raise Malformed(f"the chat template refuses it: {' '.join(str(error).split())[:200].rstrip('.')}") from None

    def adapted(self, conversation: Conversation) -> Conversation:
        """In a form that this template renders whole."""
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
        found = [] if self._takes_system else ["a system message is put before the first user message"]
        if self._takes_system and not self._shows(Conversation([_SYSTEM, *PLAIN.messages]), "Kiln system"):
            found.append("it drops a system message in training, so put that into the user's message")
        if self._for_tools is _tools_as_text:
            return [*found, "any tools and tool calls are written into the messages as JSON"]
        shows_tools = self._shows(self._for_tools(_WITH_TOOLS), "Kiln tool")
        return found if shows_tools else [*found, "it shows tool calls, but not the tools' definitions"]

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
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in conversation.tools)
        messages.append({"role": "system", "content": f"<tools>\n{listed}\n</tools>"})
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
