"""Real Transformers models, tiny and random."""

import copy
import json
import random
import shutil
import string
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.tasks.models.layers import compute_first_token_only, skip_mask_building
from kiln.trainer.fit import fit
from tests.runtime.inference.runs import WORDS, text_run
from tests.runtime.toy import whole
from tests.runtime.training import CPU, contents, read_events


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    made = {
        kind: text_run(folder / kind, task) for kind, task in (("bert", "text-classification"), ("gpt", "causal-lm"))
    }
    for path in made.values():  # those weights are too large to train from
        config = transformers.AutoConfig.from_pretrained(path, initializer_range=0.05)
        getattr(transformers, config.architectures[0])(config).save_pretrained(path)
    return {kind: str(path) for kind, path in made.items()}


@pytest.fixture
def rows():
    """The label tells from which half of the alphabet the words come."""
    rng, halves = random.Random(0), {"NA": "abcdefghijklm", "高": "nopqrstuvwxyz"}
    return [
        f"{' '.join(rng.choices(letters, k=rng.randint(4, 20)))},{label}"
        for label, letters in halves.items()
        for _ in range(80)
    ]


@pytest.fixture
def asked(models, rows, tmp_path):
    (tmp_path / "t.csv").write_text("\n".join(["text,label", *rows]))
    return Settings(
        data=tmp_path / "t.csv", model=models["bert"], encoding="utf-8", out=tmp_path / "run", lr=0.01, batch_size=16
    )


@pytest.mark.parametrize(
    ("model", "flags"), [("bert", {}), ("gpt", {"gradient_checkpointing": True}), ("bert", {"lora": True})]
)
def test_a_classifier_learns_and_loads_with_transformers_alone(asked, models, model, flags):
    task, settings = open_task(replace(asked, model=models[model], epochs=6, **flags))
    summary = fit(task, settings, CPU)
    assert (summary["train_samples"], summary["val_samples"], summary["val_accuracy"]) == (144, 16, 1)

    loaded, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        asked.out, output_loading_info=True
    )
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(asked.out)
    answers = loaded(**tokenizer(["a b c d e f", "x y z w"], padding=True, return_tensors="pt")).logits.argmax(1)
    assert [loaded.config.id2label[int(answer)] for answer in answers] == ["NA", "高"]
    val = task.prepare(whole(task.val_set).tensors)
    assert task.loss(task.forward(loaded, val), val).mean().item() == pytest.approx(summary["val_loss"], rel=1e-2)


def test_lora_saves_only_what_it_trains_and_resumes_from_that(asked):
    asked = replace(asked, lora=True, lora_rank=2, epochs=1)
    fit(*open_task(asked), CPU)
    saved = safetensors.torch.load_file(max(asked.out.glob("checkpoints/*/model.safetensors")))
    assert all("lora_" in name or "classifier" in name for name in saved)
    assert (asked.out / "adapter/adapter_model.safetensors").exists()
    assert fit(*open_task(replace(asked, epochs=2)), CPU)["steps"] == 18
    first = contents(asked.out)
    fit(*open_task(replace(asked, fresh=True)), CPU)
    assert contents(asked.out / "previous/1") == first


def test_the_order_of_the_rows_does_not_matter(asked, rows):
    before = open_task(asked)[0]
    random.Random(1).shuffle(rows)
    asked.data.write_text("\n".join(["text,label", *rows]))
    after = open_task(asked)[0]
    assert after.identity() == before.identity()
    torch.testing.assert_close(whole(after.train_set).tensors, whole(before.train_set).tensors)


@pytest.fixture
def corpus(models, tmp_path):
    (tmp_path / "c.txt").write_text((" ".join(string.ascii_lowercase) + "\n") * 100)
    (tmp_path / "v.txt").write_text(" ".join(string.ascii_lowercase * 3))
    paths = {"data": tmp_path / "c.txt", "val": tmp_path / "v.txt", "out": tmp_path / "run"}
    return Settings(**paths, model=models["gpt"], objective="causal-lm", max_length=12, lr=0.02, epochs=2)


def test_packing_predicts_every_token_once(corpus):
    batch = whole(open_task(corpus)[0].train_set)
    predicted = batch.tensors["input_ids"][:, 1:][batch.tensors["attention_mask"][:, 1:].bool()]
    assert [WORDS[token] for token in predicted] == [*(string.ascii_lowercase * 100)[1:], "[END]"]
    assert batch.total_weight == len(predicted)


@pytest.mark.parametrize("flags", [{}, {"lora": True}, {"packing": False, "epochs": 20}])
def test_a_language_models_loss_falls_and_is_the_one_of_transformers(corpus, flags):
    task, settings = open_task(replace(corpus, **flags))
    summary = fit(task, settings, CPU)
    assert summary["val_loss"] < read_events(corpus.out, "step")[0]["loss"] - 0.2
    val = whole(task.val_set).tensors
    val = {name: val[name] for name in ("input_ids", "attention_mask")}
    labels = val["input_ids"].masked_fill(val["attention_mask"] == 0, -100)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(corpus.out)(**val, labels=labels).loss
    assert summary["val_loss"] == pytest.approx(theirs.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"objective": "causal-lm"}, "not a causal language model"),
        ({"max_length": 64}, "at most 32 tokens"),
        ({"model": "resnet18"}, "a model for images"),
        ({"image_size": 32}, "--image-size has no effect on text"),
    ],
)
def test_what_does_not_fit_is_refused(asked, flags, message):
    with pytest.raises(InputError, match=message):
        open_task(replace(asked, **flags))


def test_a_model_of_another_language_is_refused(asked):
    asked.data.write_text("text,label\n" + "".join(f"很快 好吃 味道足 {number},{number % 2}\n" for number in range(20)))
    with pytest.raises(InputError, match="multilingual"):
        open_task(asked)


@pytest.fixture
def copied(models, tmp_path):
    return shutil.copytree(models["gpt"], tmp_path / "copy")


def test_weights_that_would_stay_random_and_a_missing_tokenizer_are_refused(corpus, copied):
    weights = safetensors.torch.load_file(copied / "model.safetensors")
    compiled = {f"_orig_mod.{name}": tensor.clone() for name, tensor in weights.items()}
    safetensors.torch.save_file(compiled, copied / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(InputError, match="missing or have the wrong shape"):
        fit(*open_task(replace(corpus, model=str(copied))), CPU)
    for path in copied.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        open_task(replace(corpus, model=str(copied)))


def test_pickled_weights_on_an_old_torch_are_refused_for_that_reason(corpus, copied, monkeypatch):
    torch.save(safetensors.torch.load_file(copied / "model.safetensors"), copied / "pytorch_model.bin")
    (copied / "model.safetensors").unlink()
    # Transformers' own refusal, told that torch is old.
    monkeypatch.setattr("transformers.utils.import_utils.is_torch_greater_or_equal", lambda version: version < "2.5")
    with pytest.raises(InputError, match=r"(?s)only as pytorch_model\.bin.*torch 2\.6 or later"):
        fit(*open_task(replace(corpus, model=str(copied))), CPU)


def test_a_text_begins_as_the_models_prompts_will(corpus, copied):
    tokenizer = transformers.AutoTokenizer.from_pretrained(copied, bos_token="z", add_bos_token=True)
    tokenizer.save_pretrained(copied)
    ids = whole(open_task(replace(corpus, model=str(copied)))[0].train_set).tensors["input_ids"]
    assert [WORDS[token] for token in ids[0, :3]] == ["z", "a", "b"]
    assert (ids[:, 1:] == WORDS.index("z")).sum() == 100


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_lora_keeps_frozen_weights_in_bf16_where_it_can(corpus, copied, precision, dtype):
    transformers.AutoModelForCausalLM.from_pretrained(copied).bfloat16().save_pretrained(copied)
    fit(*open_task(replace(corpus, model=str(copied), lora=True, precision=precision, max_steps=2)), CPU)
    assert {tensor.dtype for tensor in safetensors.torch.load_file(corpus.out / "model.safetensors").values()} == {
        dtype
    }


@pytest.mark.parametrize("kind", ["distilbert", "bert", "roberta", "xlm-roberta", "electra"])
def test_computing_the_first_token_alone_gives_the_same_logits_and_gradients(kind):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=30, hidden_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    full = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    short = copy.deepcopy(full)
    compute_first_token_only(short)
    batch = {"input_ids": torch.randint(2, 30, (3, 7)), "attention_mask": torch.ones(3, 7).tril(3)}
    assert short.base_model(**batch)[0].shape[1] == 1
    logits = [model(**batch).logits for model in (full, short)]
    sum(logits).square().sum().backward()
    torch.testing.assert_close(*logits)
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (full, short)))


@pytest.mark.parametrize("max_length", [4, 32], ids=["all full", "padded"])
def test_an_encoders_step_reads_no_value_and_gives_the_logits_of_a_plain_call(asked, max_length):
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is not torch.ops.aten._local_scalar_dense.default  # on a GPU, this would synchronize
            return function(*args, **kwargs or {})

    task = open_task(replace(asked, max_length=max_length))[0]
    model, batch = task.build_model().eval(), whole(task.val_set).tensors
    with NoReading():
        logits = task.forward(model, task.prepare(batch))
    torch.testing.assert_close(logits, model(batch["input_ids"], batch["attention_mask"]).logits)


@pytest.mark.parametrize("rows_searched", [1000, 0])
def test_the_worst_mistakes_are_kept_as_they_were_written(asked, rows, monkeypatch, rows_searched):
    monkeypatch.setattr("kiln.tasks.text._MAX_ROWS_SEARCHED", rows_searched)
    fit(*open_task(replace(asked, max_steps=1, lr=1e-9)), CPU)
    mistakes = json.loads((asked.out / "mistakes.json").read_text())
    assert mistakes["worst"]
    for each in mistakes["worst"]:
        row = f"{each['text']},{mistakes['classes'][each['label']]}"
        assert row == rows[int(each["name"].removeprefix("t.csv:")) - 2] if rows_searched else row in rows


@pytest.mark.parametrize(
    ("kind", "options", "skips"),
    [
        *((kind, {}, True) for kind in ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")),
        ("mistral", {"sliding_window": 3}, False),
    ],
)
def test_a_decoder_without_a_mask_gives_the_same_logits_and_saves_no_trace_of_it(kind, options, skips, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=30, num_hidden_layers=2, **sizes, **options)
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    skip_mask_building(unmasked := copy.deepcopy(plain), max_length=7, has_padding=True)
    assert (unmasked.config._attn_implementation != "sdpa") == skips
    ids, mask = torch.randint(2, 30, (3, 7)), torch.ones(3, 7).tril(4)
    torch.testing.assert_close(*(model(ids, attention_mask=mask).logits[mask > 0] for model in (plain, unmasked)))
    unmasked.save_pretrained(tmp_path)
    assert "kiln" not in (tmp_path / "config.json").read_text()


def test_a_classifier_goes_on_from_its_adapter_with_its_head(asked, tmp_path):
    first = fit(*open_task(replace(asked, lora=True, max_steps=5)), CPU)
    task, settings = open_task(
        replace(asked, model=str(asked.out / "adapter"), out=tmp_path / "more", max_steps=1, lr=1e-9)
    )
    assert fit(task, settings, CPU)["val_loss"] == pytest.approx(first["val_loss"], rel=1e-5)
    with pytest.raises(InputError, match="not LORA for CAUSAL_LM"):
        open_task(replace(settings, objective="causal-lm", text_column="text"))
