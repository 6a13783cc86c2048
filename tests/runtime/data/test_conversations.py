"""Chat datasets in every form give the same conversations."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from kiln.cli.data import inspect_data
from kiln.data.tables import Layout, Row, open_table
from kiln.errors import InputError
from kiln.migrations.data import with_released_chats
from kiln.observe.events import to_json_text
from kiln.settings import Settings
from tests.runtime.chat import turns, write_rows

SYSTEM = {"role": "system", "content": "Be brief."}
WANTED = [SYSTEM, *turns("Hi", "Hello", 'Add, "please"\n\n1 + 1', "二")]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in WANTED[1:]]
PART = {"type": "text", "value": "c"}
EXCHANGES = [{"human": WANTED[at]["content"], "assistant": WANTED[at + 1]["content"]} for at in (1, 3)]
FORMS = {
    "firefly": {"category": "Sums", "conversation": EXCHANGES, "system": "Be brief."},
    "llama-factory": {"messages": [each | {"content": [PART | {"value": each["content"]}]} for each in WANTED]},
    "torchtune": {"messages": [each | {"content": [{"type": "text", "content": each["content"]}]} for each in WANTED]},
    "openai": {"messages": WANTED},
    "parts": {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in WANTED]},
    "sharegpt": {"conversations": SHAREGPT, "system": "Be brief."},
    "ultrachat": {"prompt": "Hi", "prompt_id": "f0e3", "messages": WANTED},
    "alpaca": {
        "instruction": 'Add, "please"',
        "input": "1 + 1",
        "output": "二",
        "system": "Be brief.",
        "history": [["Hi", "Hello"]],
    },
}
ANSWERS = [{"role": "assistant", "content": text} for text in ("good", "bad")]
PREFERENCES = {
    "ms-swift": {"messages": turns("Hi", "good"), "rejected_response": "bad"},
    "ms-swift, whole": {"messages": turns("Hi", "good"), "rejected_messages": turns("Hi", "bad")},
    "ms-swift, texts": {"query": "Hi", "response": "good", "rejected_response": "bad"},
    "llama-factory": {"chosen_messages": turns("Hi", "good"), "rejected_messages": turns("Hi", "bad")},
    "stack exchange": {"question": "Hi", "response_j": "good", "response_k": "bad"},
    "strings": {"prompt": "Hi", "chosen": "good", "rejected": "bad"},
    "trl": {"prompt": turns("Hi"), "chosen": ANSWERS[:1], "rejected": ANSWERS[1:]},
    "implicit": {"prompt": "Hi", "chosen": turns("Hi", "good"), "rejected": turns("Hi", "bad"), "messages": WANTED},
    "sharegpt": {"conversations": SHAREGPT[:1], "chosen": {"from": "gpt", "value": "good"}, "rejected": ANSWERS[1]},
}


def write(folder, form, rows):
    path = folder / f"d.{form.removeprefix('pandas ')}"
    if form == "jsonl":
        write_rows(path, rows)
    elif form == "json":
        path.write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-8-sig")
    elif form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        encode = repr if form == "pandas csv" else json.dumps
        with path.open("w", newline="") as file:
            cells = ([cell if isinstance(cell, str) else encode(cell) for cell in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    return path


def read(path, **layout):
    return list(open_table(path, Layout(chat="detect", **layout)).rows())


def nested_call(depth):
    return '{"name": "f", "arguments": ' + '{"a": ' * depth + "1" + "}" * (depth + 1)


def objective_of(path, **flags):
    return inspect_data(Settings(data=path, **flags))[0]["objective"]


@pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "csv", "pandas csv"])
def test_every_layout_in_every_format_is_recognized(form, tmp_path):
    for row in FORMS.values():
        path = write(tmp_path, form, [row] * 3)
        assert [each.conversation.messages for each in read(path)] == [WANTED] * 3
        assert objective_of(path) == "sft"
    for row in PREFERENCES.values():
        found = read(path := write(tmp_path, form, [row] * 3))[0].conversation
        assert (found.messages, found.rejected, found.prompt_length) == (turns("Hi", "good"), turns("Hi", "bad"), 1)
        assert objective_of(path) == "dpo"


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_tool_calls_get_the_form_that_templates_take(form, tmp_path):
    call, tool = {"name": "add", "arguments": {"a": 1}}, {"name": "add", "description": "Adds"}
    said = zip(("human", "function_call", "observation", "gpt"), ("Hi", json.dumps(call), "2", "Two"), strict=True)
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in said], "tools": json.dumps([tool])}
    calls = [{"type": "function", "function": call | {"arguments": '{"a": 1}'}}]
    middle = [{"role": "assistant", "content": None, "tool_calls": calls}, {"role": "tool", "content": "2"}]
    first, last = turns("Hi", "Two")
    openai = {"messages": [first, *middle, last], "tools": [{"type": "function", "function": tool}]}
    one, other = (read(write(tmp_path, form, [row]))[0].conversation for row in (sharegpt, openai))
    assert one == other
    assert one.messages[1]["tool_calls"] == [{"type": "function", "function": call}]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "narrator", "content": "a"}], "message 1 of its 'messages' has the role 'narrator'"),
        ([*turns("a"), "b"], "message 2 of its 'messages' has no role"),
        (turns("a"), "no message from the assistant"),
        (turns("", "b"), "no prompt"),
        (turns("a", " "), "one of its answers is empty"),
        ("[{'role': 'user'", "is not a list of messages"),
        (None, "is empty"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "such as an image"),
        ([*turns("a"), {"from": "function_call", "value": "add(1)"}], "tool call that is not a JSON object"),
        ([*turns("a"), ANSWERS[0] | {"loss_scale": 2}], "has the loss_scale 2, and only 0 and 1"),
        ([*turns("a"), ANSWERS[0] | {"train_detail": [{"train": False}]}], "has the key 'train_detail'"),
        (turns("a", [PART | {"train": False}, PART]), "only some parts of message 2"),
        ([turns("a")[0] | {"train": True}, ANSWERS[0]], "only the assistant's can be"),
        ([{"role": "user", "said": "a"}, ANSWERS[0]], "has no content, but the key 'said'"),
        (turns([{"type": "text", "said": "a"}], "b"), "has a part whose text is not"),
        *(([*turns("a"), {"from": "tool_call", "value": nested_call(depth)}], "nest") for depth in (200, 900)),
        (turns("a", "\ud83d"), "not valid in the file's encoding"),
    ],
)
def test_a_malformed_conversation_is_named_by_its_row(messages, cause, tmp_path):
    rows = [{"id": 1, "messages": WANTED}, {"id": 2, "messages": messages}, {"id": 3, "messages": WANTED}]
    first, bad, last = read(write_rows(tmp_path / "d.jsonl", rows))
    assert isinstance(first, Row)
    assert isinstance(last, Row)
    assert bad.name == "d.jsonl:2"
    assert cause in bad.cause


def test_questions_with_labels_are_still_for_classification(tmp_path):
    def table(**more):
        rows = [{"question": f"is it number {n}?"} | {key: make(n) for key, make in more.items()} for n in range(30)]
        return write(tmp_path, "csv", rows)

    assert objective_of(table(answer=lambda n: f"it is number {n}")) == "sft"
    assert objective_of(path := table(answer=lambda n: ["yes", "no"][n % 2])) == "classification"
    assert objective_of(path, objective="sft") == "sft"
    assert objective_of(table(answer=lambda n: f"it is number {n}", label=lambda n: n % 2)) == "classification"


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_conversations_with_verdicts_need_the_flag_and_bad_ones_are_not_trained_on(form, tmp_path):
    path = write(tmp_path, form, [{"messages": WANTED, "label": number != 1} for number in range(3)])
    with pytest.raises(InputError, match="--objective sft --max-skipped 1"):
        objective_of(path)
    assert objective_of(path, objective="sft", max_skipped=1) == "sft"
    assert [isinstance(row, Row) for row in open_table(path, Layout(chat="sft")).rows()] == [True, False, True]


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"masked": True}])
def test_a_turn_that_is_marked_is_context(mark, tmp_path):
    question, answer = turns("a", "b")
    call = {"role": "tool_call", "content": '{"name": "f"}'}
    in_parts = answer | {"content": [{"type": "text", "text": "b"} | mark]}
    messages = [question, answer | mark, question, in_parts, question, answer, call | mark, call, question, answer]
    found = read(write_rows(tmp_path / "d.jsonl", [{"messages": messages}]))[0].conversation.messages
    assert [turn.get("weight", 1) for turn in found if turn["role"] == "assistant"] == [0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    "said",
    [
        [
            {"type": "reasoning", "value": "Hm."},
            {"type": "tool_call", "value": '{"name": "f", "arguments": {"a": null}}'},
        ],
        [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "f", "input": {"a": None}}],
    ],
    ids=["LLaMA-Factory", "Anthropic"],
)
def test_parts_hold_reasoning_calls_and_results(said, tmp_path):
    messages = turns("Hi", said, [{"type": "tool_result", "content": "2"}], "Two")
    _, call, result, _ = read(write_rows(tmp_path / "d.jsonl", [{"messages": messages}]))[0].conversation.messages
    assert (call["reasoning_content"], call["tool_calls"][0]["function"]["arguments"]) == ("Hm.", {"a": None})
    assert result == {"role": "tool", "content": "2"}


def test_the_nulls_that_arrow_adds_are_no_arguments(tmp_path):
    calls = [[{"function": {"name": "f", "arguments": {key: 1}}}] for key in "ab"]
    rows = [{"messages": [*turns("Hi"), {"role": "assistant", "tool_calls": each}]} for each in calls]
    exported = write(tmp_path, "jsonl", pyarrow.Table.from_pylist(rows).to_pylist())
    for path in (write(tmp_path, "parquet", rows), exported):
        found = [row.conversation.messages[1]["tool_calls"][0]["function"]["arguments"] for row in read(path)]
        assert found == [{"a": 1}, {"b": 1}]


def test_a_key_that_first_appears_late_is_used_or_its_row_is_skipped(tmp_path):
    row, thought = {"instruction": "a", "output": "b"}, "Let me think about that first."
    late = [{"system": "Be brief.", "input": "c", "reasoning": thought, "id": 1}, {"rejected": "d"}, {"weight": 0}]
    path = write_rows(tmp_path / "d.jsonl", [row] * 1000 + [row | each for each in late])
    path.write_text(path.read_text() + "\n \n")
    used, rejected, marked = read(path)[1000:]
    question, answer = turns("a\n\nc", "b")
    assert used.conversation.messages == [SYSTEM, question, answer | {"reasoning_content": thought}]
    assert "'rejected', which the first rows lack" in rejected.cause
    assert "'weight' marks it as not to be trained on" in marked.cause


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_a_run_of_a_release_reads_what_it_read_then(form, tmp_path):
    question, answer = turns("a", "b")
    call = {"function": {"name": "f", "arguments": {"a": None}}}
    messages = [question, answer | {"loss": False, "tool_calls": [call]}, question | {"content": [PART]}, answer]
    path = write(tmp_path, form, [{"messages": messages, "weight": 0, "reasoning": "Let me think about that."}] * 2)
    found = next(open_table(path, with_released_chats(Layout(chat="sft"))).rows()).conversation.messages
    calls = [{"type": "function", "function": {"name": "f", "arguments": {}}}]
    assert found == [question, answer | {"tool_calls": calls}, *turns("", "b")]


def test_flags_name_other_columns(tmp_path):
    path = write(tmp_path, "csv", [{"de": f"Hallo {number}", "en": f"Hello {number}"} for number in range(9)])
    table = open_table(path, Layout(chat="sft", text_column="de", label_column="2"))
    assert next(table.rows()).conversation.messages == turns("Hallo 0", "Hello 0")


def test_a_language_model_on_plain_text_sees_the_answers_too(tmp_path):
    path = write_rows(tmp_path / "d.jsonl", [{"question": f"Why {n}?", "answer": f"So {n}."} for n in range(9)])
    assert inspect_data(Settings(data=path, objective="causal-lm"))[0]["examples"][0] == repr("Why 0?\n\nSo 0.")


def test_the_report_is_json_in_any_locale():
    assert json.loads(to_json_text(WANTED, encoding="ascii").encode("ascii")) == WANTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": WANTED, "images": ["a.jpg"]}, "only text is supported"),
        ({"prompt": "a", "completion": "b", "label": False}, "may mark some of them as bad"),
        ({"instruction": "a", "output": "b", "reward": 0.1}, "'reward', which may mark some of them as bad"),
        ({"chosen": "Human: a Assistant: b", "rejected": "Human: a Assistant: c"}, "and no prompt"),
    ],
)
def test_other_kinds_of_chat_data_are_named(row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        objective_of(write_rows(tmp_path / "d.jsonl", [row] * 3))


def test_messages_that_pandas_wrote_from_parquet_are_read(tmp_path):
    path = write(tmp_path, "csv", [{"messages": str(np.array(WANTED))}] * 2)
    assert read(path)[0].conversation.messages == WANTED


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"instruction": '{"role": "user"}', "output": '{"from": "Oslo"}'}, ['{"role": "user"}', '{"from": "Oslo"}']),
        ({"prompt": "def f():", "completion": "    return 1\n"}, ["def f():", "    return 1"]),
        ({"instruction": "a", "input": "", "context": "b", "output": "c"}, ["a\n\nb", "c"]),
        ({"instruction": "a", "article": "b", "choices": ["c", "d"], "output": "c"}, ["a\n\nb\n\nc\nd", "c"]),
        ({"messages": turns("a"), "completion": "b"}, ["a", "b"]),
    ],
)
def test_no_part_of_a_text_is_lost(row, wanted, tmp_path):
    assert read(write_rows(tmp_path / "d.jsonl", [row]))[0].conversation.messages == turns(*wanted)


def test_columns_beside_the_messages_are_part_of_the_conversation(tmp_path):
    own = {"role": "system", "content": "Be brief."}
    row = {"system": "You are a potter.", "history": [["Hi", "Hello"]], "messages": [own, *turns("Why?", "So.")]}
    (found,) = read(write_rows(tmp_path / "d.jsonl", [row]))
    said = ["You are a potter.\n\nBe brief.", "Hi", "Hello", "Why?", "So."]
    assert [turn["content"] for turn in found.conversation.messages] == said


def test_a_conversation_as_plain_text_keeps_its_reasoning_and_calls(tmp_path):
    answer = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    path = write_rows(tmp_path / "d.jsonl", [{"messages": [*turns("Why?"), answer]}])
    (found,) = open_table(path, Layout(chat="causal-lm")).rows()
    assert found.text == 'Why?\n\nHm.\n\n{"name": "add", "arguments": {"a": 1}}'
