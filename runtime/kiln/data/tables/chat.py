"""Recognizes the columns of a chat dataset, and turns the records of any table into conversations."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

from kiln.data.sampler import Unreadable
from kiln.data.tables.cells import CHAT_NAMES, LABEL_NAMES, TEXT_NAMES, as_text, fold, is_damaged, is_id
from kiln.data.tables.conversation import (
    MARKS,
    REASONING,
    Conversation,
    Malformed,
    Message,
    ends_with_answer,
    history_in,
    holds_exchanges,
    holds_messages,
    is_filled,
    is_trained,
    listed_messages,
    messages_in,
    parsed,
    shared_length,
    text_in,
    tools_in,
    truth_of,
    without_nulls,
)
from kiln.data.tables.layout import (
    DETECT,
    DETECT_FOR_CHAT_MODEL,
    PROMPTS,
    ROW_LIMIT,
    SAMPLE_ROWS,
    Grid,
    Layout,
    NoRowsError,
    Record,
    Row,
    column_of,
    find_header,
    is_split_column,
    split_named,
    too_long,
)
from kiln.data.tables.text_formats import LateKeys
from kiln.errors import InputError
from kiln.settings.specs import CAUSAL_LM, CONVERSATIONS, DPO, SFT, Target, target_of

_VERDICTS = {"label", "labels", "ktotag"}
_GRADES = {"score", "rating", "reward", "correct", "iscorrect", "corrected", "revision"}
_MEDIA = {"images", "videos", "audios", "image", "video", "audio"}
_MARKS = {fold(key): key for key in MARKS if key not in _VERDICTS}
_OF_ANY_ROW = ("system", "tools", "options")
_OF_A_PROMPT = ("history", "input", "context", "choices")
_LONGEST_SWITCH = 20
"""A column named reasoning may only say on or off."""
_FEWEST_ROWS_PER_CLASS, _LONGEST_CLASS = 3, 40

Cells = Callable[[int], list[object]]
"""The first cells of a column."""

_NESTED_ROWS = 20
_TOO_DEEP = "it is nested too deeply"


class NoConversationsError(InputError):
    pass


class UnfitConversationsError(InputError):
    """They are conversations, so reading the table in another way would not help."""


@dataclass(frozen=True)
class ChatColumns:
    by_role: dict[str, int]
    """The keys are those of `CHAT_NAMES`."""
    objective: str
    spare: list[int]
    """Other columns that bear on a row where they are filled."""

    def take_spare(self, cells: dict[str, object], title: str, cell: object, *, is_late: bool) -> None:
        """Adds a spare column's cell to the row's, or refuses the row. `is_late` is for a key the first rows lack."""
        name = fold(title)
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
    folded, target = list(map(fold, titles)), target_of(layout.chat)
    found = _by_flags(file, titles, layout)
    for role, usual in CHAT_NAMES.items():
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
        layout.chat != PROMPTS and target not in (Target.ANSWERS, Target.TEXT) and {"messages", "answer"} & {*found}
    )
    is_preference = bool("rejected" in found and has_chosen and not layout.label_column)
    if is_preference and "chosen" not in found:
        is_preference = target == Target.PREFERENCE or any(map(is_filled, cells(found["rejected"])))
    found = _used(found, cells, is_preference=is_preference, needs_answer=layout.chat != PROMPTS)
    listed = ", ".join(map(repr, titles[:12])) or "no header"
    if is_preference and not found and (layout.chat == DETECT or target in CONVERSATIONS):
        fix = "put the prompt into a column named prompt, or make chosen and rejected lists of messages."
        raise UnfitConversationsError(f"{file} has chosen and rejected texts, and no prompt.", fix)
    if target == Target.PREFERENCE and not is_preference:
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
    reads_rejected = is_preference and (layout.chat == DETECT or target == Target.PREFERENCE)
    return ChatColumns(found, DPO if reads_rejected else SFT, spare)


def _holds_turns(cell: object) -> bool:
    return holds_messages(cell) or holds_exchanges(cell)


def _is_prose(cell: object) -> bool:
    return len(as_text(cell)) > _LONGEST_SWITCH


def _optional_role(name: str, found: dict[str, int]) -> str | None:
    roles = [*_OF_ANY_ROW, *(() if "messages" in found else _OF_A_PROMPT)]
    if "rejected" not in found:
        roles.append("reasoning")
    return next((role for role in roles if name in CHAT_NAMES[role]), None)


def _is_spare(name: str, column: int, found: dict[str, int], cells: Cells) -> bool:
    if name in _VERDICTS:  # or else they are classes
        return "rejected" not in found and all(truth_of(cell) is not None for cell in cells(column) if is_filled(cell))
    return name in _MARKS or _optional_role(name, found) is not None


def _by_flags(file: str, titles: list[str], layout: Layout) -> dict[str, int]:
    found, folded = {}, list(map(fold, titles))
    for role, flag, name in (("prompt", "text", layout.text_column), ("answer", "label", layout.label_column)):
        if name and fold(name) in folded:
            found[role] = folded.index(fold(name))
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
        used = ("messages", "history", *_OF_ANY_ROW, "reasoning", *(() if is_answered else ("answer",)))
        return {role: at for role, at in found.items() if role in used}
    is_whole = "prompt" in found and ("answer" in found or not needs_answer)
    return {role: at for role, at in found.items() if role not in ("chosen", "rejected")} if is_whole else {}


def _require_no_other_reading(
    file: str, found: dict[str, int], folded: list[str], cells: Cells, layout: Layout
) -> None:
    """A table with labels is for classification, and one with a text column is plain text for causal-lm."""
    others = {name for at, name in enumerate(folded) if at not in found.values()}
    has_text = bool(others & TEXT_NAMES)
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
        is_other = are_classes or "choices" in found or bool(others & (LABEL_NAMES - {"category", "topic"}))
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


class Conversations:
    label_columns: tuple[str, ...] = ()

    def __init__(self, grid: Grid, layout: Layout) -> None:
        self._grid, self._layout = grid, layout
        if not grid.sample:
            raise NoRowsError.of(grid.name)
        self._header = find_header(grid, layout)
        self._titles = self._header.names or [str(at + 1) for at in range(len(grid.sample[0][1]))]
        self._found = chat_columns(grid.name, self._titles, self._first_cells, layout)
        self._columns, self.objective = self._found.by_role, self._found.objective
        titles = [
            each for each in enumerate(self._titles) if each[0] not in (*self._columns.values(), *self._found.spare)
        ]
        self._split = [at for at, title in titles if is_split_column(title, column_of(grid.sample, at))][:1]
        self._read = [*self._columns.values(), *self._found.spare, *self._split]
        self._is_parquet = grid.facts.get("format") == "Parquet"
        self._id = self._id_column() if layout.chat == PROMPTS else None
        self.id_column = None if self._id is None else self._titles[self._id]

    def describe(self) -> dict[str, str]:
        facts = dict(self._grid.facts)
        if self._grid.keys is None:
            facts["header"] = f"row {self._header.number}" if self._header.number else "none"
        named = ((role, self._titles[self._columns[role]]) for role in CHAT_NAMES if role in self._columns)
        facts["chat columns"] = ", ".join(title if title == role else f"{title} ({role})" for role, title in named)
        facts["chat columns"] += "".join(f", {self._titles[at]}" for at in self._found.spare)
        if self._layout.chat == CAUSAL_LM:
            facts["chat columns"] += ", joined as plain text; --objective sft trains on the answers alone"
        unused = [repr(title) for at, title in enumerate(self._titles) if title and at not in self._read]
        return facts | ({"unused columns": ", ".join(unused)} if unused else {})

    def rows(self) -> Iterator[Row | Unreadable]:
        for record in self._grid.records([*self._read, *([] if self._id is None else [self._id])]):
            if isinstance(record, Unreadable):
                yield record
            elif self._is_data(record):
                place = f"{self._grid.name}:{record[0]}"
                try:
                    yield self._row(record[1], place)
                except Malformed as fault:
                    yield Unreadable(place, str(fault))
                except RecursionError:
                    yield Unreadable(place, _TOO_DEEP)

    def _id_column(self) -> int | None:
        asked = self._layout.id_column
        for at, title in enumerate(self._titles):
            if (fold(asked) == fold(title) or asked == str(at + 1)) if asked else is_id(title):
                return at
        if asked:
            raise InputError(f"{self._grid.name} has no column {asked!r}.", "check --id-column.")
        return None

    def _first_cells(self, column: int) -> list[object]:
        """The grid's sample has text alone."""
        rows = (cells for number, cells in self._grid.sample[:SAMPLE_ROWS] if number > self._header.number)
        texts: list[object] = [cells[column] for cells in rows if column < len(cells) and cells[column]]
        if self._grid.keys is None or len(texts) > _NESTED_ROWS:
            return texts
        with closing(self._grid.records([column])) as records:
            read = (record[1] for record in islice(records, _NESTED_ROWS) if not isinstance(record, Unreadable))
            return [cells[column] for cells in read if column < len(cells)]

    def _is_data(self, record: Record) -> bool:
        """Not an empty row, nor a header, which concatenated files repeat."""
        number, cells = record
        has_cells = self._grid.keys is not None or any(map(is_filled, cells))
        return number > self._header.number and has_cells and list(map(as_text, cells)) != self._titles

    def _row(self, cells: Sequence[object], place: str) -> Row:
        if self._grid.splits_text and any(map(as_text, cells[len(self._titles) :])):
            raise Malformed(f"it has {len(cells)} cells, where the table has {len(self._titles)}")
        conversation = self._conversation(self._by_role(cells))
        if len(content := conversation.as_json) > ROW_LIMIT:
            raise too_long(place)
        if conversation.is_too_deep():
            raise Malformed(_TOO_DEEP)
        if is_damaged(content):
            raise Malformed("it has bytes that are not valid in the file's encoding")
        split = next((split_named(cells[at], self._titles[at]) for at in self._split if at < len(cells)), "train")
        if self._layout.chat == CAUSAL_LM:
            return Row(conversation.as_document(texts_only=self._layout.is_wrapped), None, place, split=split)
        row_id = as_text(cells[self._id]) if self._id is not None and self._id < len(cells) else None
        return Row(conversation.question(), None, place, id=row_id, conversation=conversation, split=split)

    def _by_role(self, cells: Sequence[object]) -> dict[str, object]:
        found = {role: cells[at] for role, at in self._columns.items() if at < len(cells)}
        spare = [(self._titles[at], cells[at], False) for at in self._found.spare if at < len(cells)]
        if cells and isinstance(late := cells[-1], LateKeys):
            spare += [(key, cell, True) for key, cell in late.items()]
        for title, cell, is_late in spare:
            try:
                self._found.take_spare(found, title, cell, is_late=is_late)
            except Malformed:
                if self._layout.chat != PROMPTS:
                    raise
        # Arrow gives each object the keys of all others, as nulls. They stay when Datasets exports JSON.
        is_padded = self._is_parquet or any(map(_has_padded_question, found.values()))
        return without_nulls(found) if is_padded else found

    def _conversation(self, cells: dict[str, object]) -> Conversation:
        options = parsed(cells.get("options"))
        options = {key: each for key, each in options.items() if each is not None} if isinstance(options, dict) else {}
        prompt = self._prompt(cells)
        if "rejected" in self._columns:
            prompt, answer, rejected = self._preference(prompt, cells)
        else:
            answer, rejected = self._messages(cells, "answer", "assistant"), []
        if thought := as_text(cells.get("reasoning")):
            _add_reasoning(prompt + answer, thought)
        if system := as_text(cells.get("system")):
            prompt = self._with_system(prompt, system)
        found = Conversation(prompt + answer, tools_in(cells.get("tools")), options)
        if self._layout.chat == PROMPTS:
            if not found.question().strip():
                raise Malformed("it has no message from the user")
            return found
        _require_answered(found.messages, self._title("answer") if "answer" in self._columns and not answer else None)
        if self.objective != DPO:
            return found
        _require_answered(prompt + rejected, None)
        return replace(found, rejected=prompt + rejected, prompt_length=len(prompt))

    def _with_system(self, prompt: list[Message], system: str) -> list[Message]:
        if not prompt or prompt[0]["role"] != "system":
            return [{"role": "system", "content": system}, *prompt]
        if system in prompt[0]["content"] or self._layout.is_wrapped:
            return prompt
        return [prompt[0] | {"content": f"{system}\n\n{prompt[0]['content']}"}, *prompt[1:]]

    def _prompt(self, cells: dict[str, object]) -> list[Message]:
        if "messages" in self._columns:
            turns = listed_messages(cells.get("messages"), self._title("messages"))
            earlier = [] if self._layout.is_wrapped else history_in(cells.get("history"))
            at = int(turns[0]["role"] == "system")
            if shared_length(earlier, turns[at:]) < len(earlier):
                turns[at:at] = earlier
            if "answer" not in self._columns:
                return turns
        else:
            turns = [turn for role in ("prompt", "input", "context") for turn in self._messages(cells, role, "user")]
            if is_filled(choices := parsed(cells.get("choices"))):
                turns.append({"role": "user", "content": _listed(choices)})
            if turns[1:] and all(turn["role"] == "user" for turn in turns):
                turns = [{"role": "user", "content": "\n\n".join(turn["content"] for turn in turns)}]
        # As in TRL, the answers within a prompt column are context.
        context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]
        if not turns and "prompt" in self._columns and "chosen" not in self._columns:
            raise Malformed(f"its {self._title('prompt')} is empty")
        return context if "messages" in self._columns else history_in(cells.get("history")) + context

    def _preference(self, prompt: list[Message], cells: dict[str, object]) -> tuple[list[Message], ...]:
        first = next(role for role in ("chosen", "answer", "messages") if role in self._columns)
        rejected = self._messages(cells, "rejected", "assistant")
        chosen = [] if first == "messages" else self._messages(cells, first, "assistant")
        if first != "chosen" and rejected and rejected[0]["role"] != "assistant":
            chosen = prompt + chosen
        elif first == "messages":  # the rejected answer replaces all that follows the last question
            end = max((at + 1 for at, turn in enumerate(prompt) if turn["role"] == "user"), default=0)
            prompt, chosen = prompt[:end], prompt[end:]
        if chosen and chosen[0]["role"] != "assistant":  # each is a whole conversation
            shared = shared_length(chosen[:-1], rejected[:-1])
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        for role, answer in ((first, chosen), ("rejected", rejected)):
            if not answer:
                raise Malformed(f"its {self._title(role)} is empty")
            if answer[0]["role"] != "assistant":
                raise Malformed("its chosen and rejected conversations have different prompts")
        return prompt, chosen, rejected

    def _messages(self, cells: dict[str, object], role: str, speaker: str) -> list[Message]:
        return messages_in(cells.get(role), speaker, self._title(role)) if role in cells else []

    def _title(self, role: str) -> str:
        return repr(self._titles[self._columns[role]] if role in self._columns else role)


def _has_padded_question(cell: object) -> bool:
    turns = (turn for turn in cell if isinstance(turn, dict)) if isinstance(cell, list) else ()
    return any(turn.get("role") == "user" and turn.get("tool_calls", ()) is None for turn in turns)


def _listed(choices: object) -> str:
    if isinstance(choices, list) and not any(isinstance(each, list | dict) for each in choices):
        return "\n".join(map(as_text, choices))
    return text_in(choices) or json.dumps(choices, ensure_ascii=False, default=str)


def _add_reasoning(messages: list[Message], thought: str) -> None:
    """To the last answer, unless that has its own."""
    for last in messages[-1:]:
        has_own = thought in last["content"] or "</think>" in last["content"] or any(map(last.get, REASONING))
        if last["role"] == "assistant" and not has_own:
            last["reasoning_content"] = thought


def _require_answered(messages: list[Message], empty_column: str | None) -> None:
    if empty_column:
        raise Malformed(f"its {empty_column} is empty")
    answers = [message for message in messages if message["role"] == "assistant" and message.get("weight") != 0]
    if not answers:
        raise Malformed("it has no message from the assistant to train on")
    if not all(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
        raise Malformed("one of its answers is empty")
    if not any(message["content"].strip() for message in messages if message["role"] != "assistant"):
        raise Malformed("it has an answer and no prompt")
