"""Models that are not shaped like BERT or GPT-2. `python -m benchmarks.architectures` has them all."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import transformers

from benchmarks.architectures.__main__ import cases, outcome_of
from benchmarks.architectures.text import write_checkpoint
from kiln import hub
from kiln.errors import InputError
from kiln.hub import weights_digest
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.inference.runs import kiln
from tests.runtime.training import CPU, RUNTIME

CASES = cases()
DOCS = (RUNTIME.parent / "docs/guides/models.md").read_text()
HARD = [
    *(("classification", name) for name in ("roberta", "markuplm", "xlnet", "bart", "t5")),
    *(("classification with LoRA", name) for name in ("bert", "gpt2")),
    ("causal-lm with LoRA", "mamba"),
]
SAMPLE = random.Random(0).sample([case for case in CASES if case[0] != "timm"], 16)
SAMPLE += random.Random(0).sample([case for case in CASES if case[0] == "timm" and "test" in case[1]], 2)


@pytest.mark.release
@pytest.mark.parametrize(("group", "name"), HARD + SAMPLE)
def test_it_trains_and_loads_or_the_docs_name_it(group, name):
    outcome, detail = outcome_of(CASES[group, name])
    assert outcome == "passed" or (outcome != "failed" and (group, name) not in HARD and f"`{name}`" in DOCS), detail


@pytest.fixture
def asked(tmp_path):
    def asked(model_type, *texts, labels=("no", "yes"), **flags):
        write_checkpoint(model_type, tmp_path / "base", causal=flags.get("objective") == "causal-lm")
        rows = [f"{text},{labels[at % 2]}" for at, text in enumerate([*texts, *(f"a b {each}" for each in "cdefgh")])]
        (tmp_path / "t.csv").write_text("\n".join(["text,label", *rows]))
        paths = {"data": tmp_path / "t.csv", "val": tmp_path / "t.csv", "out": tmp_path / "run"}
        return Settings(**paths, model=str(tmp_path / "base"), max_steps=1, **flags)

    return asked


def test_positions_begin_after_the_padding_id(asked):
    assert open_task(asked("roberta"))[1].max_length == 64 - 3 - 1


def test_the_saved_tokenizer_has_the_models_limit_and_no_truncation(asked):
    settings = asked("bert", max_length=8)
    fit(*open_task(settings), CPU)
    assert transformers.AutoTokenizer.from_pretrained(settings.out).model_max_length == 64
    assert json.loads((settings.out / "tokenizer.json").read_text())["truncation"] is None


@pytest.mark.parametrize("model_type", ["bart", "xlnet"])
def test_an_end_token_in_a_text_and_padding_leave_the_answer_alone(asked, capsys, model_type):
    settings = asked(model_type, "a </s> b")
    fit(*open_task(settings), CPU)
    alone, padded = (
        json.loads(kiln(capsys, "predict", settings.out, "a </s> b", *others, "--json")[1])[0]["probabilities"]
        for others in ([], ["a b c d e f g h"])
    )
    assert padded == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize(("labels", "is_kept"), [(("NO", "YES"), True), (("approve", "reject"), False)])
def test_a_head_is_kept_only_for_its_own_classes(asked, labels, is_kept):
    settings = asked("bert", labels=labels)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(settings.model, id2label={0: "no", 1: "yes"})
    base.save_pretrained(settings.model)
    task = open_task(settings)[0]
    assert task.build_model().classifier.weight.equal(base.classifier.weight) == is_kept
    assert ("own" in task.describe_data()["head"]) == is_kept


@pytest.mark.parametrize("place", ["by name", "in the cache", "fetched"])
def test_an_adapter_names_its_base_as_the_hub_does(asked, tmp_path, monkeypatch, place):
    settings, repository = asked("llama", objective="causal-lm", lora=True), tmp_path / "hub/models--someone--tiny"
    snapshot = shutil.copytree(settings.model, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    (tmp_path / "base" / hub.NOTE).write_bytes(hub.note_for("someone/tiny", digest=weights_digest(snapshot)))
    model = {"by name": "someone/tiny", "in the cache": str(snapshot), "fetched": settings.model}[place]
    fit(*open_task(replace(settings, model=model)), CPU)
    adapter = settings.out / "adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == "someone/tiny"
    assert str(tmp_path) not in (adapter / "README.md").read_text()


def test_a_token_beyond_the_embeddings_is_refused(asked):
    settings = asked("bert", "a zebra")
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    tokenizer.add_tokens([*(f"word{number}" for number in range(50)), "zebra"])
    tokenizer.save_pretrained(settings.model)
    with pytest.raises(InputError, match=r"(?s)'zebra' the id 106.*resize_token_embeddings"):
        open_task(settings)


def test_a_model_that_sees_later_tokens_is_no_language_model(asked):
    with pytest.raises(InputError, match="sees the tokens that it should predict"):
        fit(*open_task(asked("bert-generation", objective="causal-lm")), CPU)


def test_a_failure_in_the_models_own_code_is_a_message(asked, capsys):
    settings = asked("xmod")
    transformers.AutoConfig.from_pretrained(settings.model, default_language=None).save_pretrained(settings.model)
    status, _, output = kiln(capsys, "train", "--data", settings.data, "--model", settings.model, "--out", settings.out)
    assert (status, "cannot be trained: ValueError in modeling_xmod.py" in output, "Traceback" in output) == (
        2,
        True,
        False,
    )
