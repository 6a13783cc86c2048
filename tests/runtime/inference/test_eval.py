"""`kiln eval`: generated answers, and the rows that are scored."""

import csv
import json

import pytest
import transformers

from kiln.inference.evaluate import compare
from kiln.run_files import SPLIT_KEYS
from kiln.settings import Settings
from kiln.settings.value_types import DataSource, Mixture
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.chat import byte_tokenizer, chat_model, turns, write_chats, write_rows
from tests.runtime.inference.runs import CLASSES, WORDS, kiln
from tests.runtime.inference.test_published import greedy, printed
from tests.runtime.training import CPU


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


def _reviews(path, first=0, count=60):
    texts = (" ".join(WORDS[3 + at // 5**digit % 5] for digit in range(4)) for at in range(first, first + count))
    path.write_text("text,label\n" + "".join(f"{text},{CLASSES[at % 3]}\n" for at, text in enumerate(texts)))
    return path


def _trained(tmp_path, **settings):
    return fit(*open_task(Settings(max_steps=1, seed=7, out=tmp_path / "run", **settings)), CPU)


@pytest.mark.parametrize("kind", ["labels", "images", "chats", "documents"])
def test_of_the_training_data_only_the_held_out_rows_are_scored(kind, tmp_path, classifier, image_folder, capsys):
    data = {"labels": _reviews(tmp_path / "d.csv"), "images": image_folder}.get(kind)
    data = data or write_chats(tmp_path / "d.jsonl", 30)
    options = {
        "labels": {"model": str(classifier)},
        "images": {"model": "small-cnn", "image_size": 16},
        "chats": {"model": chat_model(tmp_path / "base"), "lora": True, "merge": False, "sample_answers": 0},
        "documents": {"model": str(tmp_path / "base"), "objective": "causal-lm", "max_length": 32},
    }
    summary, run = _trained(tmp_path, data=data, **options[kind]), tmp_path / "run"
    expected = (summary["val_samples"], pytest.approx(summary["val_loss"], rel=1e-4))
    for place in (data, data.with_stem("renamed")):
        report = printed(capsys, "eval", run, "--data", data.rename(place))
        assert (report["samples"], report["loss"]) == expected
    assert printed(capsys, "eval", run, "--data", place, "--all-rows")["samples"] > summary["train_samples"]
    if kind == "chats":
        report = printed(capsys, "eval", run, "--data", place, "--generate", "--max-new-tokens=1")
        assert len(report["answers"]) == summary["val_samples"]


def test_each_file_of_a_mixture_has_its_own_held_out_rows(tmp_path, classifier, capsys):
    files = [_reviews(tmp_path / f"{first}.csv", first) for first in (0, 100)]
    data = Mixture.of(DataSource(file, weight=2.0) for file in files)
    summary = _trained(tmp_path, data=data, model=str(classifier))
    counts = [printed(capsys, "eval", tmp_path / "run", "--data", file)["samples"] for file in files]
    assert sum(counts) == summary["val_samples"]


def test_training_data_with_no_known_held_out_rows_is_refused(tmp_path, classifier, capsys):
    data, val = _reviews(tmp_path / "d.csv"), _reviews(tmp_path / "v.csv", 100, 90)
    _trained(tmp_path, data=data, val=val, model=str(classifier))
    assert printed(capsys, "eval", tmp_path / "run", "--data", val)["samples"] == 90
    status, _, err = kiln(capsys, "eval", tmp_path / "run", "--data", data)
    assert (status, "trained on every row" in err) == (2, True), err
    (tmp_path / "run" / SPLIT_KEYS).unlink()  # as in a run of format 1
    status, _, err = kiln(capsys, "eval", tmp_path / "run", "--data", _reviews(data, count=61))
    assert (status, "has changed" in err) == (2, True), err


def test_trained_rows_are_left_out_of_any_file(tmp_path, classifier, capsys):
    (folder := tmp_path / "data").mkdir()
    (folder / "test.csv").write_text("text\nno label\nnone here\n")
    summary = _trained(tmp_path, data=_reviews(folder / "train.csv").parent, model=str(classifier))
    assert printed(capsys, "eval", tmp_path / "run", "--data", folder)["samples"] == summary["val_samples"]
    edited = printed(capsys, "eval", tmp_path / "run", "--data", _reviews(tmp_path / "more.csv", 50, 30))
    assert 20 <= edited["samples"] < 30
