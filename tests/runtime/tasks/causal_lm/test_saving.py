"""What is saved is what was measured: loaded with the libraries alone, it has the run's validation scores."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

from kiln import hub
from kiln.errors import InputError, KilnError
from kiln.hub import published_as, weights_digest
from kiln.tasks.builtin import open_task
from kiln.tasks.causal_lm.model import ROUTER_LOSS, TRAINED_TOKENS
from kiln.tasks.models import layers, lora
from kiln.tasks.models.text_model import BASE_DIGEST
from kiln.trainer.fit import fit
from kiln.trainer.session import resumed_spec
from tests.runtime.chat import CHATML, byte_tokenizer, chat_model, turns, write_chats, write_preferences
from tests.runtime.inference.runs import kiln
from tests.runtime.tasks.causal_lm.test_step import log_probability, sequences_of
from tests.runtime.toy import whole
from tests.runtime.training import CPU, read_events, read_json, stopped_at


@pytest.fixture
def brief(chats):
    return replace(chats, lora=True, max_steps=2, sample_answers=0)


def trained(settings, resumed=None):
    task, settings = open_task(settings, resumed)
    return task, fit(task, settings, CPU)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def scores_of(model, task):
    return torch.stack([log_probability(model, *each) for each in sequences_of(whole(task.val_set))])


def loss_of(model, task):
    return -float(scores_of(model, task).sum()) / whole(task.val_set).total_weight


def margin_of(model, reference, task):
    rewards = 0.1 * (scores_of(model, task) - scores_of(reference, task))
    return float((rewards[0::2] - rewards[1::2]).mean())


@pytest.mark.parametrize(("lr", "dtype"), [(2e-5, "float32"), (0.01, "bfloat16")])
def test_a_merge_is_in_half_precision_only_if_that_keeps_the_margin(brief, lr, dtype, tmp_path, capsys):
    base = chat_model(tmp_path / "base", dtype="bfloat16")
    settings = replace(brief, data=write_preferences(brief.data), model=base, lr=lr)
    task, summary = trained(replace(settings, merge=False))
    assert kiln(capsys, "merge", brief.out, "--out", tmp_path / "later")[0] == 0
    trained(replace(settings, precision="bf16", out=tmp_path / "at-once"))
    for folder in (tmp_path / "later", tmp_path / "at-once"):
        assert read_json(folder / "config.json")["dtype"] == dtype
        assert margin_of(loaded(folder), loaded(base), task) == pytest.approx(summary["val_margin"], rel=0.1)


@pytest.mark.ci
@pytest.mark.parametrize("is_published_so", [False, True])
def test_an_adapter_is_merged_into_the_4_bit_weights_that_it_was_trained_on(brief, is_published_so, tmp_path, capsys):
    settings = replace(brief, quantize="nf4")
    if is_published_so:
        settings = replace(brief, model=str(shutil.copytree(brief.model, tmp_path / "small")))
        options = {"quantization_config": lora.nf4(torch.float32), "device_map": {"": "cpu"}}
        transformers.AutoModelForCausalLM.from_pretrained(brief.model, **options).save_pretrained(settings.model)
        with pytest.raises(InputError, match="add --lora"):
            trained(replace(settings, lora=False))
    task, summary = trained(settings)
    trained(replace(settings, merge=False, out=tmp_path / "alone"))
    assert kiln(capsys, "merge", tmp_path / "alone", "--out", tmp_path / "later")[0] == 0
    for folder in (brief.out, tmp_path / "later"):
        assert loss_of(loaded(folder), task) == pytest.approx(summary["val_loss"], rel=1e-4)


def test_a_changed_base_is_refused_and_a_moved_one_can_be_named(brief, tmp_path, capsys):
    settings = replace(brief, model=chat_model(tmp_path / "base"), merge=False)
    trained(settings)
    shutil.copytree(settings.model, tmp_path / "moved")
    weights = safetensors.torch.load_file(tmp_path / "moved/model.safetensors")
    weights["lm_head.weight"][7, 7] += 1
    safetensors.torch.save_file(weights, tmp_path / "base/model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="base model's digest"):
        trained(replace(settings, max_steps=3))
    with pytest.raises(InputError, match="not those that the adapter"):
        trained(replace(brief, model=str(brief.out), out=tmp_path / "more"))
    assert kiln(capsys, "merge", brief.out, "--out", tmp_path / "merged")[0] == 2
    assert "not those that the adapter" in kiln(capsys, "eval", brief.out, "--data", brief.data)[2]
    assert kiln(capsys, "merge", brief.out, "--out", tmp_path / "merged", "--base", tmp_path / "moved")[0] == 0


def test_an_adapter_names_a_hub_model_only_if_it_has_its_weights(brief, tmp_path):
    base = Path(chat_model(tmp_path / "base"))
    (base / hub.NOTE).write_bytes(hub.note_for("someone/tiny", revision="a" * 40, digest=weights_digest(base)))
    trained(replace(brief, model=str(base)))
    config = read_json(brief.out / "adapter/adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/tiny", "a" * 40)
    chat_model(base, initializer_range=0.2)
    assert published_as(base) == (str(base), None)
    trained(replace(brief, pretrained=False, out=tmp_path / "random"))
    assert not (tmp_path / "random/adapter").exists()


def test_the_tokenizer_is_saved_whole(brief, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": CHATML, "tool_use": f"tools {CHATML}"}
    base = Path(chat_model(tmp_path / "base", tokenizer=tokenizer))
    (base / "tokenizer.model").write_bytes(b"for llama.cpp")
    trained(replace(brief, model=str(base)))
    assert transformers.AutoTokenizer.from_pretrained(brief.out).chat_template == tokenizer.chat_template
    assert (brief.out / "tokenizer.model").read_bytes() == b"for llama.cpp"


def test_a_wrong_merge_fails_the_run(brief, monkeypatch):
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *_: torch.zeros(()))
    with pytest.raises(KilnError, match="off by 100% of what training changed"):
        trained(brief)
    assert not (brief.out / "model.json").exists()


def test_an_adapter_that_peft_cannot_read_back_is_refused_before_training(brief, monkeypatch):
    monkeypatch.setattr(peft.peft_model, "load_peft_weights", lambda *_, **__: {})
    with pytest.raises(InputError, match="would not read the adapter"):
        trained(brief)
    assert not read_events(brief.out, "step")


def test_a_large_model_is_compared_in_fp32_one_block_at_a_time(tmp_path, monkeypatch):
    folder, ids = chat_model(tmp_path, dtype="bfloat16", tie_word_embeddings=True), torch.arange(9)[None]
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").train(), []
    before, (first, second) = {name: each.data_ptr() for name, each in model.named_parameters()}, model.model.layers
    second.mlp.register_forward_hook(lambda *_: seen.extend(each.mlp.up_proj.weight.dtype for each in (first, second)))
    monkeypatch.setattr(layers, "_HELD_AT_ONCE", 1000)
    with layers.in_fp32(model, "cpu"):
        torch.testing.assert_close(model(ids).logits, loaded(folder)(ids).logits)
    assert seen == [torch.bfloat16, torch.float32]
    assert model.training
    assert {name: each.data_ptr() for name, each in model.named_parameters()} == before


def base_with_reserved_tokens(folder, **options):
    """As Qwen's base models: the end of a turn has the same embeddings as other tokens that were never trained."""
    chat_model(folder, **options)
    model = loaded(folder)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[byte_tokenizer().eos_token_id] = table.weight.data[200:220] = table.weight.data[200].clone()
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("is_tied", [False, True])
def test_lora_learns_an_end_of_turn_token_that_the_base_has_never_seen(brief, is_tied, tmp_path):
    base = base_with_reserved_tokens(tmp_path / "base", tie_word_embeddings=is_tied)
    trained(replace(brief, model=base, lr=0.02, max_steps=25))
    tokenizer = transformers.AutoTokenizer.from_pretrained(brief.out)
    prompt = tokenizer.apply_chat_template(turns("abc?"), add_generation_prompt=True, return_tensors="pt")
    for model in (loaded(brief.out), peft.PeftModel.from_pretrained(loaded(base), brief.out / "adapter")):
        answer = model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(answer) == "yes<|im_end|>"


def test_eval_scores_an_adapter_with_the_stop_token_that_it_was_trained_with(brief, tmp_path, capsys):
    base = chat_model(tmp_path / "base", tokenizer=byte_tokenizer(eos="<eos>"))
    _, summary = trained(replace(brief, model=base, merge=False, val=write_chats(tmp_path / "val.jsonl", 5, 1)))
    assert read_json(brief.out / "adapter/adapter_config.json")["trainable_token_indices"]
    scores = json.loads(kiln(capsys, "eval", brief.out, "--data", tmp_path / "val.jsonl", "--json")[1])
    assert scores["loss"] == pytest.approx(summary["val_loss"], rel=1e-4)


def test_a_run_of_an_older_version_resumes_with_its_own_loss_and_weights(brief, tmp_path):
    base = base_with_reserved_tokens(tmp_path / "base", kind="mixtral", output_router_logits=True)
    settings, added = replace(brief, model=base, lora_targets="q_proj"), {BASE_DIGEST, ROUTER_LOSS, TRAINED_TOKENS}
    stopped_at(1, *open_task(settings, replace(open_task(settings)[0].selection.spec, checks_base_model=False)))
    stored = read_json(brief.out / "identity.json")
    assert not added & stored["facts"].keys()
    trained(settings, resumed_spec(settings))
    assert (read_json(brief.out / "identity.json"), read_events(brief.out, "resume")[0]["step"]) == (stored, 1)
    trained(replace(settings, out=tmp_path / "new", sample_answers=1))
    assert added <= read_json(tmp_path / "new/identity.json")["facts"].keys()


def test_an_adapter_on_a_half_precision_base_goes_on_unmerged(brief, tmp_path):
    trained(replace(brief, model=chat_model(tmp_path / "base", dtype="bfloat16"), merge=False))
    trained(replace(brief, model=str(brief.out), lora=False, merge=False, out=tmp_path / "more"))
    assert read_json(tmp_path / "more/model.json")["merged"] is False


def test_training_goes_on_from_an_adapter(brief, tmp_path):
    _, first = trained(replace(brief, lora_rank=4, lora_targets="q_proj,up_proj", merge=False))
    settings = replace(brief, model=str(brief.out), lora=False, out=tmp_path / "more", lr=1e-9)
    assert trained(settings)[1]["val_loss"] == pytest.approx(first["val_loss"], rel=1e-5)
    config = read_json(tmp_path / "more/adapter/adapter_config.json")
    assert (config["r"], config["base_model_name_or_path"]) == (4, brief.model)
    with pytest.raises(InputError, match="--lora-rank cannot change"):
        open_task(replace(settings, lora_rank=8))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_dpo_from_an_adapter_has_that_adapter_as_its_reference(brief, options, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False, **options)
    start = peft.get_peft_model(loaded(brief.model), config)
    start.get_input_embeddings().weight.data *= 1.1
    start.save_pretrained(tmp_path / "start", save_embedding_layers=True)
    task, summary = trained(replace(brief, model=str(tmp_path / "start"), data=write_preferences(brief.data)))
    assert read_events(brief.out, "step")[0]["loss"] == pytest.approx(0.6931, abs=1e-3)
    assert margin_of(loaded(brief.out), start, task) == pytest.approx(summary["val_margin"], rel=1e-3)
    assert summary["val_margin"] > 0.1
