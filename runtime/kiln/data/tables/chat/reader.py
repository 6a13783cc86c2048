"""Turns the records of any table into conversations."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

from kiln.data.loading.source import Unreadable
from kiln.data.tables import names
from kiln.data.tables.cells import as_text, is_damaged
from kiln.data.tables.chat.columns import chat_columns
from kiln.data.tables.chat.conversation import (
    REASONING,
    Conversation,
    Malformed,
    Message,
    history_in,
    is_filled,
    listed_messages,
    messages_in,
    parsed,
    shared_length,
    text_in,
    tools_in,
    without_nulls,
)
from kiln.data.tables.grid import SAMPLE_ROWS, Grid, Record, column_of
from kiln.data.tables.header import find_header
from kiln.data.tables.json_records import LateKeys
from kiln.data.tables.layout import PROMPTS, ROW_LIMIT, Layout, NoRowsError, Row, is_split_column, split_named, too_long
from kiln.errors import InputError
from kiln.settings.objectives import CAUSAL_LM, DPO

_NESTED_ROWS = 20
_TOO_DEEP = "it is nested too deeply"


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
        titles = enumerate(self._titles)
        self._split = [at for at, title in titles if is_split_column(title, column_of(grid.sample, at))][:1]
        self._read = [*self._columns.values(), *self._found.spare, *self._split]
        self._is_parquet = grid.facts.get("format") == "Parquet"
        self._id = self._id_column() if layout.chat == PROMPTS else None
        self.id_column = None if self._id is None else self._titles[self._id]

    def describe(self) -> dict[str, str]:
        facts = dict(self._grid.facts)
        if self._grid.keys is None:
            facts["header"] = f"row {self._header.number}" if self._header.number else "none"
        named = ((role, self._titles[self._columns[role]]) for role in names.CHAT if role in self._columns)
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
            if (names.fold(asked) == names.fold(title) or asked == str(at + 1)) if asked else names.is_id(title):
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
        split = next((split_named(cells[at]) for at in self._split if at < len(cells)), "train")
        if self._layout.chat == CAUSAL_LM:
            return Row(conversation.as_document(), None, place, split=split)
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
        if (system := as_text(cells.get("system"))) and not (prompt and prompt[0]["role"] == "system"):
            prompt = [{"role": "system", "content": system}, *prompt]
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

    def _prompt(self, cells: dict[str, object]) -> list[Message]:
        if "messages" in self._columns:
            turns = listed_messages(cells.get("messages"), self._title("messages"))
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
        return history_in(cells.get("history")) + context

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
