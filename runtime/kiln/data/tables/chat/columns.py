"""Recognizes the columns of a chat dataset, by their names and their first cells."""

from collections.abc import Callable
from dataclasses import dataclass

from kiln.data.tables import names
from kiln.data.tables.cells import as_text
from kiln.data.tables.chat.conversation import (
    MARKS,
    Malformed,
    ends_with_answer,
    holds_exchanges,
    holds_messages,
    is_filled,
    is_trained,
    truth_of,
)
from kiln.data.tables.layout import DETECT, DETECT_FOR_CHAT_MODEL, PROMPTS, Layout
from kiln.errors import InputError
from kiln.settings.objectives import CAUSAL_LM, DPO, SFT

_VERDICTS = {"label", "labels", "ktotag"}
_GRADES = {"score", "rating", "reward", "correct", "iscorrect", "corrected", "revision"}
_MEDIA = {"images", "videos", "audios", "image", "video", "audio"}
_MARKS = {names.fold(key): key for key in MARKS if key not in _VERDICTS}
_OF_ANY_ROW = ("system", "tools", "options")
_OF_A_PROMPT = ("history", "input", "context", "choices")
_LONGEST_SWITCH = 20
"""A column named reasoning may only say on or off."""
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
    spare: list[int]
    """Other columns that bear on a row where they are filled."""

    def take_spare(self, cells: dict[str, object], title: str, cell: object, *, is_late: bool) -> None:
        """Adds a spare column's cell to the row's, or refuses the row. `is_late` is for a key the first rows lack."""
        name = names.fold(title)
        if not is_filled(cell):
            return
        if role := _optional_role(name, self.by_role):
            if not is_filled(cells.get(role)) and (role != "reasoning" or _is_prose(cell)):
                cells[role] = cell
        elif name in _MARKS or (name in _VERDICTS and truth_of(cell) is not None):
            if not is_trained({_MARKS.get(name, "label"): cell}, "it"):
                raise Malformed(f"its {title!r} marks it as not to be trained on")
        elif is_late and (name in _VERDICTS | _GRADES | _MEDIA or name.startswith(("chosen", "rejected"))):
            raise Malformed(f"it has the key {title!r}, which the first rows lack")


def chat_columns(file: str, titles: list[str], cells: Cells, layout: Layout) -> ChatColumns:
    folded = list(map(names.fold, titles))
    found = _by_flags(file, titles, layout)
    for role, usual in names.CHAT.items():
        free = (folded.index(name) for name in usual if name in folded and folded.index(name) not in found.values())
        if role not in found and (column := next(free, None)) is not None:
            found[role] = column
    if layout.text_column and not layout.label_column and any(map(holds_messages, cells(found["prompt"]))):
        found |= {} if {"chosen", "answer"} & found.keys() else {"messages": found.pop("prompt")}
    elif "messages" in found and (layout.text_column or not any(map(_holds_turns, cells(found["messages"])))):
        del found["messages"]
    if "reasoning" in found and not any(map(_is_prose, cells(found["reasoning"]))):
        del found["reasoning"]
    # In ms-swift's layouts, the ordinary answer is the chosen one.
    has_chosen = "chosen" in found or (
        layout.chat not in (SFT, PROMPTS, CAUSAL_LM) and {"messages", "answer"} & {*found}
    )
    is_preference = bool("rejected" in found and has_chosen and not layout.label_column)
    if is_preference and "chosen" not in found:
        is_preference = layout.chat == DPO or any(map(is_filled, cells(found["rejected"])))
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
    spare = [at for at, name in enumerate(folded) if at not in found.values() and _is_spare(name, at, found, cells)]
    return ChatColumns(found, DPO if is_preference and layout.chat in (DETECT, DPO) else SFT, spare)


def _holds_turns(cell: object) -> bool:
    return holds_messages(cell) or holds_exchanges(cell)


def _is_prose(cell: object) -> bool:
    return len(as_text(cell)) > _LONGEST_SWITCH


def _optional_role(name: str, found: dict[str, int]) -> str | None:
    roles = (*_OF_ANY_ROW, *(() if "messages" in found else _OF_A_PROMPT), *("reasoning",) * ("rejected" not in found))
    return next((role for role in roles if name in names.CHAT[role]), None)


def _is_spare(name: str, column: int, found: dict[str, int], cells: Cells) -> bool:
    if name in _VERDICTS:  # or else they are classes
        return "rejected" not in found and all(truth_of(cell) is not None for cell in cells(column) if is_filled(cell))
    return name in _MARKS or _optional_role(name, found) is not None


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
    if is_preference and "chosen" not in found:
        answered = _used(found, cells, is_preference=False, needs_answer=True)
        return answered and {role: at for role, at in found.items() if role in {*answered, "rejected"} - {"reasoning"}}
    if is_preference:
        has_prompt = {"prompt", "messages"} & found.keys() or any(map(holds_messages, cells(found["chosen"])))
        unused = {"answer", "reasoning", *(("prompt", "input", "context", "choices") if "messages" in found else ())}
        return {role: at for role, at in found.items() if role not in unused} if has_prompt else {}
    if "messages" in found:
        is_answered = any(map(ends_with_answer, cells(found["messages"])))
        used = ("messages", *_OF_ANY_ROW, "reasoning", *(() if is_answered else ("answer",)))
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
    elif "rejected" in found:
        is_other = False
    elif "messages" in found or folded[found["answer"]] == "completion":
        if (is_other := bool(others & _VERDICTS)) and not has_text:
            raise UnfitConversationsError(
                f"{file} has answers and a column of labels, which may mark some of them as bad.",
                "to train on the answers not marked false or 0, add --objective sft --max-skipped 1. To classify, "
                "give --text-column and --label-column.",
            )
    elif folded[found["prompt"]] == "instruction":
        is_other = bool(others & _VERDICTS)
    else:
        are_classes = layout.chat == DETECT and _are_classes(cells(found["answer"]))
        is_other = are_classes or "choices" in found or bool(others & (names.LABEL - {"category", "topic"}))
    if is_other:
        raise NoConversationsError(f"{file} is not a chat dataset.", "add --objective sft.")
    telling = (name for name in folded if name in others and (name in _GRADES or name.startswith("rejected")))
    grade = next((name for name in telling if any(map(is_filled, cells(folded.index(name))))), None)
    if grade and "rejected" not in found and layout.chat != CAUSAL_LM:
        raise UnfitConversationsError(
            f"{file} has answers and the column {grade!r}, which may mark some of them as bad.",
            "to train on every answer, add --objective sft. To predict that column, give --text-column and "
            "--label-column.",
        )


def _are_classes(cells: list[object]) -> bool:
    answers = list(filter(None, map(as_text, cells)))
    are_short = bool(answers) and max(map(len, answers)) <= _LONGEST_CLASS
    return are_short and len(answers) >= _FEWEST_ROWS_PER_CLASS * len(set(answers))
