import json
from dataclasses import replace
from functools import partial

import pytest
import safetensors.torch
import timm
import torch
import transformers

from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.tasks.models.layers import compute_first_token_only
from kiln.trainer.fit import fit
from kiln.trainer.torch_compile import compile_options, layers_to_compile, repeated_blocks
from tests.runtime.builtin_tasks import settings_for
from tests.runtime.toy import Toy
from tests.runtime.training import CPU


@pytest.mark.parametrize(("name", "blocks"), [("resnet18", 0), ("resnet50", 16), ("vit_tiny_patch16_224", 12)])
def test_a_model_is_compiled_by_block_where_its_blocks_repeat(name, blocks):
    with torch.device("meta"):
        assert len(repeated_blocks(timm.create_model(name))) == blocks


def test_berts_layer_is_compiled_once_and_its_shortened_last_one_not_at_all():
    with torch.device("meta"):
        model = transformers.BertForSequenceClassification(transformers.BertConfig())
    compute_first_token_only(model)
    assert (repeated_blocks(model), layers_to_compile(model)) == (list(model.bert.encoder.layer[:11]), 8)


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Dynamo and AOTAutograd are real. Inductor is left out, for time: test_fit.py and `kiln check --full` have it."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    return lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.ci
@pytest.mark.parametrize(
    ("kind", "flags", "graphs"), [("text-classification", {}, 1), ("causal-lm", {"gradient_checkpointing": True}, 2)]
)
def test_four_layers_take_one_compilation_and_train_as_eager_ones(kind, flags, graphs, tmp_path, compiled_graphs):
    asked = replace(settings_for(kind, tmp_path), pretrained=False, max_steps=5, **flags)
    config = transformers.AutoConfig.from_pretrained(asked.model, num_hidden_layers=4, initializer_range=0.05)
    config.update(dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0))  # dropout depends on the padding
    config.save_pretrained(asked.model)
    for compile in (True, False):
        summary = fit(*open_task(replace(asked, compile=compile, out=tmp_path / str(compile))), CPU)
        assert summary["plan"]["compile"]["value"] is compile
    assert compiled_graphs() == graphs  # a language model's loss is the second
    saved = [safetensors.torch.load_file(tmp_path / out / "model.safetensors") for out in ("True", "False")]
    torch.testing.assert_close(*saved, atol=1e-4, rtol=0)


def test_the_next_run_weighs_the_compile_time_that_was_measured(tmp_path, compiled_graphs):
    fit(Toy(), Settings(out=tmp_path / "first", compile=True, compile_mode="default"), CPU)
    assert json.loads((tmp_path / "first/measurements.json").read_text())["compile_seconds"] > 0
    reason = fit(Toy(), Settings(out=tmp_path / "second", max_steps=200), CPU)["plan"]["compile"]["reason"]
    assert reason.startswith("compiling took")


def test_max_autotune_leaves_cuda_graphs_to_the_step():
    options = torch._inductor.list_mode_options(compile_options("max-autotune")["mode"])
    assert options["max_autotune"] and not options.get("triton.cudagraphs")
