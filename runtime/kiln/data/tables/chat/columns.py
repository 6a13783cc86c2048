"""Recognizes the columns of a chat dataset, by their names and their first cells."""

from collections.abc import Callable
from dataclasses import dataclass

from kiln.data.tables import names
from kiln.data.tables.cells import as_text
from kiln.data.tables.chat.conversation import ends_with_answer, holds_messages
from kiln.data.tables.layout import DETECT, DETECT_FOR_CHAT_MODEL, PROMPTS, Layout
from kiln.errors import InputError
from kiln.settings.declaration import CAUSAL_LM, DPO, SFT

_VERDICTS = {"label", "labels", "ktotag"}
_MEDIA = {"images", "videos", "audios"}
_FEWEST_ROWS_PER_CLASS, _LONGEST_CLASS = 3, 40

Cells = Callable[[int], list[object]]
"""The first cells of a column."""


class NoConversationsError(InputError):
    pass


class UnfitConversationsError(InputError):
    """They are conversations, so reading the table in another way would not help."""


@dataclass(frozen=True)
class ChatColumns:
    by_role: dict[str, int]
    """The keys are those of `names.CHAT`."""
    objective: str


def chat_columns(file: str, titles: list[str], cells: Cells, layout: Layout) -> ChatColumns:
    folded = list(map(names.fold, titles))
    found = _by_flags(file, titles, layout)
    for role, usual in names.CHAT.items():
        free = (folded.index(name) for name in usual if name in folded and folded.index(name) not in found.values())
        if role not in found and (column := next(free, None)) is not None:
            found[role] = column
    if layout.text_column and not layout.label_column and any(map(holds_messages, cells(found["prompt"]))):
        found |= {} if {"chosen", "answer"} & found.keys() else {"messages": found.pop("prompt")}
    elif "messages" in found and (layout.text_column or not any(map(holds_messages, cells(found["messages"])))):
        del found["messages"]
    is_preference = {"chosen", "rejected"} <= found.keys() and not layout.label_column
    found = _used(found, cells, is_preference=is_preference, needs_answer=layout.chat != PROMPTS)
    listed = ", ".join(map(repr, titles[:12])) or "no header"
    if is_preference and not found and layout.chat in (DETECT, DPO, SFT):
        fix = "put the prompt into a column named prompt, or make chosen and rejected lists of messages."
        raise UnfitConversationsError(f"{file} has chosen and rejected texts, and no prompt.", fix)
    if layout.chat == DPO and not is_preference:
        cause = f"DPO needs the columns prompt, chosen and rejected, and {file} has {listed}."
        raise NoConversationsError(cause, "use a dataset of preferences; conversations alone are for --objective sft.")
    if not found:
        raise NoConversationsError(
            f"{file} has no columns of conversations: it has {listed}.",
            "use lists of messages in a column named messages, or name the columns prompt and completion; or give "
            "--text-column for the prompt and --label-column for the answer.",
        )
    if layout.chat in (DETECT, DETECT_FOR_CHAT_MODEL, CAUSAL_LM):
        _require_no_other_reading(file, found, folded, cells, layout)
    return ChatColumns(found, DPO if is_preference and layout.chat in (DETECT, DPO) else SFT)


def _by_flags(file: str, titles: list[str], layout: Layout) -> dict[str, int]:
    found, folded = {}, list(map(names.fold, titles))
    for role, flag, name in (("prompt", "text", layout.text_column), ("answer", "label", layout.label_column)):
        if name and names.fold(name) in folded:
            found[role] = folded.index(names.fold(name))
        elif name and name.isdecimal() and 0 < int(name) <= len(titles):
            found[role] = int(name) - 1
        elif name:
            fix = f"set --{flag}-column to one of {', '.join(map(repr, titles[:12]))}, or to a number from 1."
            raise InputError(f"{file} has no column {name!r}.", fix)
    return found


def _used(found: dict[str, int], cells: Cells, *, is_preference: bool, needs_answer: bool) -> dict[str, int]:
    """Empty if they make no conversation."""
    if is_preference:
        has_prompt = {"prompt", "messages"} & found.keys() or any(map(holds_messages, cells(found["chosen"])))
        unused = {"answer", *(("prompt", "input", "context") if "messages" in found else ())}
        return {role: at for role, at in found.items() if role not in unused} if has_prompt else {}
    if "messages" in found:
        is_answered = any(map(ends_with_answer, cells(found["messages"])))
        used = ("messages", "system", "tools", "options", *(() if is_answered else ("answer",)))
        return {role: at for role, at in found.items() if role in used}
    is_whole = "prompt" in found and ("answer" in found or not needs_answer)
    return {role: at for role, at in found.items() if role not in ("chosen", "rejected")} if is_whole else {}


def _require_no_other_reading(
    file: str, found: dict[str, int], folded: list[str], cells: Cells, layout: Layout
) -> None:
    """A table with labels is for classification, and one with a text column is plain text for causal-lm."""
    others = {name for at, name in enumerate(folded) if at not in found.values()}
    has_text = bool(others & names.TEXT)
    if layout.chat == CAUSAL_LM:
        is_other = has_text
    elif media := [name for name in others & _MEDIA if any(cells(folded.index(name)))]:
        cause = f"{file} has conversations with {media[0]}, and only text is supported."
        raise UnfitConversationsError(cause, "to train on the text alone, add --objective sft.")
    elif "chosen" in found:
        is_other = False
    elif "messages" in found or folded[found["answer"]] == "completion":
        if (is_other := bool(others & _VERDICTS)) and not has_text:
            raise UnfitConversationsError(
                f"{file} has answers and a column of labels, which may mark some of them as bad.",
                "to train on every answer, add --objective sft. To classify, give --text-column and --label-column.",
            )
    elif folded[found["prompt"]] == "instruction":
        is_other = bool(others & _VERDICTS)
    else:
        are_classes = layout.chat == DETECT and _are_classes(cells(found["answer"]))
        is_other = are_classes or bool(others & (names.LABEL - {"category", "topic"} | {"choices", "options"}))
    if is_other:
        raise NoConversationsError(f"{file} is not a chat dataset.", "add --objective sft.")


def _are_classes(cells: list[object]) -> bool:
    answers = list(filter(None, map(as_text, cells)))
    are_short = bool(answers) and max(map(len, answers)) <= _LONGEST_CLASS
    return are_short and len(answers) >= _FEWEST_ROWS_PER_CLASS * len(set(answers))
