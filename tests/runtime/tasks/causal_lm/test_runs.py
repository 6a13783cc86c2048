"""Whole runs on conversations, and what can be done with them."""

import io
import json
import math
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from kiln.checkpoints.store import unpack
from kiln.data.indexing import IndexedData, layout_of
from kiln.data.sources import data_of
from kiln.data.spec import DataSpec
from kiln.data.tokens import STARTS, TOKEN
from kiln.errors import InputError
from kiln.run_files import without_data
from kiln.settings import Settings
from kiln.system.machine import Gpu
from kiln.tasks.builtin import open_task
from kiln.tasks.causal_lm.memory_estimate import Room, require_room
from kiln.tasks.causal_lm.model import Placement
from kiln.tasks.causal_lm.task import tokenize
from kiln.trainer import progress
from kiln.trainer.fit import fit
from tests.runtime.chat import byte_tokenizer, chat_model, turns, write_chats, write_preferences, write_rows
from tests.runtime.inference.runs import describe, kiln
from tests.runtime.training import CPU, read_events, read_json, run_train, stopped_at


def adapter_of(out):
    return safetensors.torch.load_file(out / "adapter/adapter_model.safetensors")


def test_a_base_model_learns_to_answer_and_to_stop(chats, tmp_path, capsys, monkeypatch):
    base = chat_model(tmp_path / "base", tokenizer=byte_tokenizer(None, "<eos>"))
    flags = ["--model", base, "--chat-template=llama3", "--lora", "--lr=0.02", "--max-steps=30", "--out", chats.out]
    status, printed, _ = kiln(capsys, "train", "--data", chats.data, *flags, "--precision=fp32")
    summary = read_json(chats.out / "summary.json")
    assert status == 0
    assert all(text in printed for text in ("sft: the data has", "⟦yes<eos>⟧", "tokens/s", "after:  yes\n"))
    assert summary["val_perplexity"] == pytest.approx(math.exp(summary["val_loss"]))
    assert [each["before"] != each["after"] == "yes" for each in summary["answers"]] == [True] * 3

    tokenizer = transformers.AutoTokenizer.from_pretrained(chats.out)
    prompt = tokenizer.apply_chat_template(turns("abc?"), add_generation_prompt=True, return_tensors="pt")
    answer = transformers.AutoModelForCausalLM.from_pretrained(chats.out).generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :]) == "yes<eos>"
    assert kiln(capsys, "predict", chats.out, "abc?", "a longer one?")[1] == "yes\nyes\n"
    table = write_rows(tmp_path / "t.jsonl", [{"id": 7, "messages": turns("a?", "yes", "b?", "no")}])
    assert json.loads(kiln(capsys, "predict", chats.out, table, "--json")[1]) == [
        {"id": "7", "input": "b?", "text": "yes"}
    ]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"abc?\n\n/clear\nde?\nf?\n/exit\ng?\n")))
    assert kiln(capsys, "chat", chats.out)[:2] == (0, "yes\nyes\nyes\n")
    kiln(capsys, "report", chats.out)
    assert all(text in (chats.out / "report.html").read_text() for text in ("Answers", "tokens/s", "val perplexity"))


@pytest.mark.parametrize(
    "flags",
    [
        {"lora": True, "lora_dropout": 0.1, "lora_alpha": 8, "lora_targets": "q_proj,up_proj"},
        pytest.param({"quantize": "nf4", "optimizer": "adamw-8bit", "lora_rank": 128}, marks=pytest.mark.ci),
        pytest.param({"objective": "dpo", "cuda_graphs": True}, marks=pytest.mark.ci),
    ],
    ids=["lora", "qlora", "dpo"],
)
def test_a_run_resumes_exactly_from_checkpoints_of_the_adapter_alone(chats, flags, tmp_path):
    if "objective" in flags:
        write_preferences(chats.data)
    settings = replace(chats, **flags, deterministic=True)
    whole = fit(*open_task(replace(settings, out=tmp_path / "whole")), CPU)
    stopped_at(3, *open_task(settings))
    (checkpoint,) = sorted((chats.out / "checkpoints").glob("step-*"))[-1:]
    names = [name for file in checkpoint.glob("*.safetensors") for name in safetensors.torch.load_file(file)]
    assert names
    assert not [name for name in names if "base_layer" in name or "embed" in name]
    resumed = fit(*open_task(settings), CPU)
    torch.testing.assert_close(adapter_of(chats.out), adapter_of(tmp_path / "whole"), atol=0, rtol=0)
    assert resumed["answers"] == whole["answers"]
    assert whole["val_loss"] < read_events(chats.out, "step")[0]["loss"]
    assert whole["plan"]["cuda_graphs"]["value"] == ("cuda_graphs" in flags)
    assert "quantization_config" not in read_json(chats.out / "config.json")
    config = read_json(chats.out / "adapter/adapter_config.json")
    assert config["lora_alpha"] == flags.get("lora_alpha", 2 * config["r"])
    assert len(adapter_of(chats.out)) == 2 * 2 * (2 if "lora_targets" in flags else 7)


@pytest.mark.ci
@pytest.mark.parametrize("write", [write_chats, write_preferences])
def test_an_adapter_that_is_not_merged_is_evaluated_and_merged_later(chats, write, tmp_path, capsys):
    settings = replace(chats, data=write(chats.data), val=write(tmp_path / "v.jsonl", 5, 1), lora=True)
    summary = fit(*open_task(replace(settings, merge=False)), CPU)
    fit(*open_task(replace(settings, out=tmp_path / "merged")), CPU)
    assert not (chats.out / "model.safetensors").exists()
    for run in (chats.out, tmp_path / "merged", max((chats.out / "checkpoints").glob("step-*"))):
        scores = json.loads(kiln(capsys, "eval", run, "--data", settings.val, "--json")[1])
        assert scores["loss"] == pytest.approx(summary["val_loss"], rel=1e-3)
    assert kiln(capsys, "merge", chats.out, "--out", tmp_path / "later")[0] == 0
    later, at_once = (
        safetensors.torch.load_file(tmp_path / f"{name}/model.safetensors") for name in ("later", "merged")
    )
    torch.testing.assert_close(later, at_once)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "later").chat_template
    assert "exists" in kiln(capsys, "merge", chats.out, "--out", tmp_path / "later")[2]
    answers = [kiln(capsys, "predict", run, "a?", "--max-new-tokens=4")[:2] for run in (chats.out, tmp_path / "merged")]
    assert answers[0] == answers[1]


@pytest.mark.release
@pytest.mark.parametrize(
    ("write", "flags"), [(write_chats, ["--lora"]), (write_chats, ["--fsdp"]), (write_preferences, ["--fsdp"])]
)
def test_two_ranks_train_as_one_does(chats, write, flags, tmp_path):
    model = chat_model(tmp_path / "model", dtype="bfloat16", tie_word_embeddings=True)
    settings = replace(chats, data=write(chats.data), model=model, lora="--lora" in flags, batch_size=5, lr=0.001)
    alone = fit(*open_task(replace(settings, out=tmp_path / "alone")), CPU)
    same = ["--model", model, "--batch-size=5", "--lr=0.001", "--max-steps=6", "--precision=fp32", "--device=cpu"]
    ranks = ["--nproc-per-node=2", "--micro-batch-size=1", "--out", chats.out]
    result = run_train("--data", chats.data, *same, *ranks, *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    steps = [read_events(out, "step") for out in (chats.out, tmp_path / "alone")]
    assert [step["loss"] for step in steps[0]] == pytest.approx([step["loss"] for step in steps[1]], rel=1e-3)
    assert [step["tokens"] for step in steps[0]] == [step["tokens"] for step in steps[1]]
    summary = read_json(chats.out / "summary.json")
    assert summary["val_perplexity" if write is write_chats else "val_loss"] == pytest.approx(
        alone["val_perplexity" if write is write_chats else "val_loss"], rel=1e-3
    )
    assert [each["before"] for each in summary["answers"]] == [each["before"] for each in alone["answers"]]
    weights = [safetensors.torch.load_file(out / "model.safetensors") for out in (chats.out, tmp_path / "alone")]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_the_plan_says_when_a_model_is_padded(chats, tmp_path):
    plan = fit(*open_task(replace(chats, model=chat_model(tmp_path / "model", "lfm2"), max_steps=1)), CPU)["plan"]
    assert plan["packing"]["value"] is False
    assert "padded: a lfm2 model" in plan["packing"]["reason"]


def test_kiln_data_marks_the_trained_tokens_and_counts_what_is_cut(chats, capsys):
    texts = [(f"q{number}", "yes") for number in range(20)] + [("a", "b" * 60), ("c" * 60, "d"), ("e" * 2000, "f")]
    write_rows(chats.data, [{"messages": turns(*each)} for each in texts])
    assert "assistant\n⟦" in kiln(capsys, "data", chats.data, "--model", chats.model)[1]
    report = json.loads(kiln(capsys, "data", chats.data, "--model", chats.model, "--max-length=50", "--json")[1])
    assert (report["lengths"]["truncated"], report["lengths"]["without_answer"]) == (1, 2)
    task, _ = open_task(replace(chats, max_length=50))
    assert len(task.train_set) + len(task.val_set) == 21
    assert open_task(chats)[1].max_length == 2048
    with pytest.raises(InputError, match="leaves no answer in any sample"):
        open_task(replace(chats, max_length=8))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora": True, "lora_targets": "q_proj,vproj"}, "names vproj.*\n.*v_proj"),
        ({"lora_alpha": 8}, "no effect on a run without --lora"),
        ({"quantize": "nf4", "fsdp": True}, "does not go with --fsdp"),
        ({"lora": True, "pretrained": False, "merge": False}, "--no-pretrained.*\n.*drop --no-merge"),
        ({"objective": "dpo"}, "prompt, chosen and rejected"),
    ],
)
def test_flags_that_do_not_fit_are_refused(chats, flags, message):
    with pytest.raises(InputError, match=message):
        fit(*open_task(replace(chats, **flags)), CPU)


@pytest.mark.parametrize(
    ("gibibytes", "flags", "advice"),
    [
        (24, {}, ["--lora (about 16 GiB)", "--quantize nf4", "180 GB"]),
        (12, {"lora": True}, ["--quantize nf4 (about 7 GiB)", "24 GB, such as an RTX 4090"]),
        (24, {"lora": True}, None),
    ],
)
def test_a_job_that_cannot_fit_is_refused_with_no_weights_at_hand(chats, gibibytes, flags, advice, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    transformers.Qwen3Config(**sizes, dtype="bfloat16").save_pretrained(tmp_path / "Qwen3-8B")
    byte_tokenizer().save_pretrained(tmp_path / "Qwen3-8B")
    memory = {"total_bytes": gibibytes * 2**30, "free_bytes": gibibytes * 2**30}
    machine = replace(CPU, gpus=(Gpu(name="GPU", uuid="GPU-0", capability=(8, 9), **memory),))
    settings = replace(chats, model=str(tmp_path / "Qwen3-8B"), precision=None, **flags)
    if advice is None:
        assert open_task(settings, None, machine)[1].lora
        return
    with pytest.raises(InputError, match=r"8\.2 billion") as refusal:
        open_task(settings, None, machine)
    assert all(text in refusal.value.fix for text in advice), refusal.value.fix


def test_advice_to_shard_names_an_optimizer_that_can_be_sharded():
    config = transformers.Qwen3Config(hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, dtype="bfloat16")
    model, room = SimpleNamespace(name="8B", config=config), Room(40 * 2**30, 8, True, "bf16")
    with pytest.raises(InputError, match="add --fsdp --optimizer adamw "):
        require_room(model, Settings(optimizer="adafactor"), room, 512)


def test_a_chat_model_is_tuned_on_answers_that_could_be_classes(chats):
    write_rows(chats.data, [{"question": f"is {n} even?", "answer": ["yes", "no"][n % 2]} for n in range(30)])
    assert open_task(chats)[1].objective == "sft"


def test_pairs_that_are_cut_before_they_differ_are_left_out_with_a_warning(chats):
    rows = [{"prompt": f"{n}?", "chosen": "a" * n + "yes", "rejected": "a" * n + "no"} for n in (1, 2, 3, 40)]
    task, _ = open_task(replace(chats, data=write_rows(chats.data, rows), val=chats.data, max_length=40))
    assert len(task.train_set) == 3
    assert "1 of 4 training samples are left out" in task.selection.findings[0].cause


def test_fsdp_on_one_rank_trains_in_fp32_and_an_inconsistent_generation_config_is_saved(chats, tmp_path):
    model = chat_model(tmp_path / "model", dtype="bfloat16")
    (tmp_path / "model/generation_config.json").write_text('{"do_sample": false, "temperature": 0.9}')
    summary = fit(*open_task(replace(chats, model=model, fsdp=True, max_steps=1), None, CPU), CPU)
    assert {each.dtype for each in safetensors.torch.load_file(chats.out / "model.safetensors").values()} == {
        torch.float32
    }
    assert read_json(chats.out / "generation_config.json")["eos_token_id"]
    assert summary.keys() - without_data(summary).keys() == {"answers"}


def test_a_stored_adapter_of_random_weights_is_not_put_on_the_published_ones(chats, tmp_path, capsys):
    fit(*open_task(replace(chats, lora=True, merge=False, max_steps=1)), CPU)
    stored = chats.out / "settings.json"
    stored.write_text(json.dumps(read_json(stored) | {"pretrained": False}))
    for command in (["predict", chats.out, "a?", "--max-new-tokens=1"], ["merge", chats.out, "--out", tmp_path / "m"]):
        status, _, said = kiln(capsys, *command)
        assert (status, "--no-pretrained" in said) == (2, True)


@pytest.fixture
def documents(chats):
    rows = [{"text": f"{number} is a number" * (1 + number % 3)} for number in range(12)]
    return replace(chats, data=write_rows(chats.data, rows), val=chats.data, objective="causal-lm", max_length=64)


def test_throughput_leaves_out_the_time_before_tokens_were_counted(documents, monkeypatch):
    def newest_progress():
        stored = read_json(max((documents.out / "checkpoints").glob("step-*")) / "state.json")
        return unpack(stored["state"]["progress"], {})

    with monkeypatch.context() as patch:
        patch.setattr(progress, "asdict", lambda it: {k: v for k, v in asdict(it).items() if "token" not in k})
        stopped_at(2, *open_task(documents))
    before = newest_progress()
    stopped_at(4, *open_task(documents))
    summary, after = fit(*open_task(documents), CPU), newest_progress()
    tokens = sum(step["tokens"] for step in read_events(documents.out, "step")[before["steps"] :])
    seconds = after["train_seconds"] - before["train_seconds"]
    assert summary["tokens_per_second"] == pytest.approx(tokens / seconds, abs=0.1)


@pytest.mark.parametrize(
    ("separate", "packing"),
    [(True, True), (False, True), (True, False)],
    ids=["separate", "attending across documents", "unpacked"],
)
def test_eval_cuts_and_masks_documents_as_the_run_did(documents, separate, packing, capsys):
    settings = replace(documents, max_steps=1, packing=packing)
    spec = replace(open_task(settings)[0].selection.spec, separates_documents=separate)
    summary = fit(*open_task(settings, spec), CPU)
    for run in (documents.out, max((documents.out / "checkpoints").glob("step-*"))):
        scores = json.loads(kiln(capsys, "eval", run, "--data", documents.val, "--json")[1])
        assert scores["loss"] == pytest.approx(summary["val_loss"], rel=1e-5)


def test_held_out_samples_with_no_answer_are_left_out_with_a_warning(chats, tmp_path):
    def written(name, *lengths):
        return write_rows(tmp_path / f"{name}.jsonl", [{"messages": turns(name[1] * n, "yes")} for n in lengths])

    files = {"data": written("train", 1, 2), "val": written("val", 1, 2, 60), "test": written("test", 60, 61)}
    task, _ = open_task(replace(chats, **files, max_length=40))
    causes = [finding.cause.partition(" samples are left out")[0] for finding in task.selection.findings]
    assert causes == ["1 of 3 validation", "2 of 2 test"]


@pytest.mark.parametrize("checks", [True, False], ids=["new", "stored"])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_reasoning_that_the_template_lacks_is_trained_on_except_in_a_stored_run(chats, objective, checks):
    question, answer = turns("Why?", "yes")
    row = {"prompt": [question], "chosen": [answer | {"reasoning_content": "\nLet me see.\n"}], "rejected": "no"}
    settings = replace(chats, objective=objective)
    write_rows(chats.data, [row])
    data = IndexedData(data_of(settings, None), objective, spec=DataSpec(checks_rendering=checks))
    data.open_tables(layout_of(settings))
    model = tokenize(data, settings, Placement())
    text = model.tokenizer.decode(np.fromfile(data.indexes["train"].tokens, TOKEN) % STARTS)
    assert ("assistant\n<think>\nLet me see.\n</think>\n\nyes" in text) == checks
    assert any("leaves out the reasoning of 1 of 1" in finding.cause for finding in data.findings) != checks


def test_a_rare_long_conversation_is_not_cut(chats):
    texts = [(f"q{number}", "yes") for number in range(300)] + [("a", "b" * 1500)]
    write_rows(chats.data, [{"messages": turns(*each)} for each in texts])
    assert open_task(chats)[1].max_length == 1536


def test_predict_marks_where_an_answer_of_several_lines_ends(tmp_path, capsys, monkeypatch):
    chat_model(tmp_path)
    run = describe(tmp_path, {"task": "sft", "max_length": 64})
    answers = ["one\n\ntwo", "yes"]

    def printed(*arguments):
        texts = iter(answers)
        monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "decode", lambda *_, **__: next(texts))
        return kiln(capsys, "predict", run, *arguments, "--max-new-tokens=1")[1]

    assert printed("a\nb?", "c?") == "--- answer to: a b?\none\n\ntwo\n--- end\nyes\n"
    assert printed("a?") == "one\n\ntwo\n"
    assert [each["text"] for each in json.loads(printed("a?", "c?", "--json"))] == answers


def test_sample_answers_in_a_batch_are_those_of_each_prompt_alone(chats, monkeypatch):
    task, _ = open_task(replace(chats, val=write_chats(chats.data.with_name("val.jsonl"), 12, 1), sample_answers=10))
    monkeypatch.setattr("kiln.tasks.causal_lm.task._ANSWER_TOKENS", 6)
    model = task.build_model().eval()
    together = task.sample_answers(model)
    monkeypatch.setattr("kiln.tasks.causal_lm.task._ANSWERS_AT_ONCE", 1)
    assert together == task.sample_answers(model)
    assert len(together) == 10
    assert len(set(together.values())) > 1


def test_sample_answers_can_be_turned_off_in_a_resumed_run(chats, monkeypatch):
    stopped_at(2, *open_task(chats))
    task, settings = open_task(replace(chats, sample_answers=0))
    monkeypatch.setattr(task, "sample_answers", lambda model: pytest.fail("it generated"))
    assert "answers" not in fit(task, settings, CPU)
    assert read_events(chats.out, "resume")[0]["step"] == 2
