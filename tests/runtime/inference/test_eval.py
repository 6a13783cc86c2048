"""`kiln eval`: generated answers, and the rows that are scored."""

import csv
import json

import pytest
import transformers

from kiln.evaluate.answers import compare
from tests.runtime.chat import byte_tokenizer, chat_model, turns, write_rows
from tests.runtime.inference.runs import kiln
from tests.runtime.inference.test_published import greedy, printed


@pytest.mark.parametrize(
    ("answer", "reference", "exact", "rouge"),
    [
        ("The cat sat on a mat.", "the cat was on the mat", 0, 4 / 6),
        ("今天天气很好。", "今天天气不好。", 0, 5 / 6),
        ("用Python写", "用 Java 写", 0, 2 / 3),
        ("Москва большая", "Москва маленькая", 0, 1 / 2),
        ("भारत महान है", "भारत बड़ा है", 0, 2 / 3),
        ("<think>\nIs it 5?\n</think>\n\n42", "42\n", 1, 1),
        ("-5", "5", 0, 1),
        ("👍", "👍", 1, 1),
        ("", "yes", 0, 0),
    ],
)
def test_answers_are_compared_in_any_script(answer, reference, exact, rouge):
    assert compare(answer, reference) == {"exact_match": exact, "rouge_l": pytest.approx(rouge, abs=1e-5)}


def test_batched_answers_are_the_model_s_own_and_keep_their_references(tmp_path, capsys):
    name, tokenizer = chat_model(tmp_path / "model", max_position_embeddings=256), byte_tokenizer()
    model, questions = transformers.AutoModelForCausalLM.from_pretrained(name), ["A?", "A longer one?", "Why not?"]
    own = [greedy(model, tokenizer, question) for question in questions]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    chats = [turns(questions[0], own[0]), turns(questions[1], "其他", "Thanks"), [*turns(questions[2]), call]]
    data = write_rows(tmp_path / "d.jsonl", [{"messages": each} for each in (*chats, turns("x" * 300, "y"))])
    arguments = "eval", name, "--data", data, "--generate", "--max-new-tokens=6"

    report = printed(capsys, *arguments, "--out", out := tmp_path / "answers.csv")
    references = [own[0], "其他", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>']
    assert [(it["input"], it["text"], it["reference"]) for it in report["answers"]] == [
        *zip(questions, own, references, strict=True)
    ]
    assert (report["exact_match"], report["cut_off"], list(report["unanswered"])) == (1 / 3, 3, [f"{data.name}:4"])
    assert report["rouge_l"] == pytest.approx(
        sum(compare(*it)["rouge_l"] for it in zip(own, references, strict=True)) / 3
    )
    with out.open(encoding="utf-8-sig", newline="") as file:
        assert [(row["reference"], row["exact_match"]) for row in csv.DictReader(file)][1] == ("其他", "0")
    assert "exact_match  0.3333" in kiln(capsys, *arguments, "--device=cpu")[1]


def test_generating_needs_a_chat_model_and_references(classifier, tmp_path, capsys):
    (data := tmp_path / "d.jsonl").write_text(json.dumps({"text": "a b c"}))
    for model, said in ((classifier, "needs a chat model"), (chat_model(tmp_path / "model"), "needs answers")):
        status, _, err = kiln(capsys, "eval", model, "--data", data, "--generate", "--device=cpu")
        assert (status, said in err) == (2, True), err
