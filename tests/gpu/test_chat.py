"""Chat fine-tuning on a GPU: packed attention, loading straight to the device, QLoRA, CUDA graphs and memory."""

import gc
import json
import warnings
from dataclasses import replace

import pytest
import torch

from kiln.data.sampler import BatchIndexes
from kiln.observe.monitor import fragmentation_warning
from kiln.plan import Measurements, MicroBatchConfig, make_plan
from kiln.settings import Settings
from kiln.system.machine import probe
from kiln.tasks.builtin import open_task
from kiln.tasks.causal_lm import memory_estimate
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from kiln.trainer.fit import fit
from kiln.trainer.monitoring import gpu_memory
from kiln.trainer.planner import peak_bytes
from kiln.trainer.results import ResultSaver
from kiln.trainer.trials import TrialSteps, replay_obstacle
from tests.runtime.chat import chat_model, turns, write_chats, write_preferences, write_rows
from tests.runtime.training import read_events

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def machine():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    return probe()


def settings_in(folder, kind="qwen3", write=write_chats, sizes=None, **options):
    model = chat_model(folder / "model", kind, dtype="bfloat16", **sizes or {})
    same = {"lora": True, "lr": 0.003, "max_steps": 12, "group_by_length": False, "cache": folder / "cache"}
    return Settings(data=write(folder / "d.jsonl", 200), model=model, **same | options)


def trained(settings, machine, out, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = fit(*open_task(replace(settings, out=out, **options), None, machine), machine)["plan"]
    assert [str(each.message) for each in caught if "stream" in str(each.message)] == []
    assert plan["device"]["value"].startswith("cuda")
    return plan, [step["loss"] for step in read_events(out, "step")]


def engine_for(settings, machine, load=None, **variant):
    task, settings = open_task(settings, None, machine)
    plan = make_plan(machine, settings, Measurements())
    variant = replace(plan.variant, **variant)
    return Engine(task, task.build_model(), Device(plan), variant, lr=1, optimizer=settings.optimizer, micro_batch=load)


@pytest.mark.parametrize(
    "write",
    [pytest.param(write_chats, marks=pytest.mark.ci), pytest.param(write_preferences, marks=pytest.mark.release)],
)
def test_packed_compiled_and_replayed_steps_have_the_losses_of_padded_ones(write, machine, tmp_path):
    settings = settings_in(tmp_path, write=write)
    _, padded = trained(settings, machine, tmp_path / "padded", packing=False)
    plan, packed = trained(settings, machine, tmp_path / "packed", compile=True, cuda_graphs=True, micro_batch_size=3)
    assert [plan[name]["value"] for name in ("packing", "compile", "cuda_graphs")] == [True] * 3, plan
    assert "FlashAttention" in plan["packing"]["reason"]
    assert packed == pytest.approx(padded, rel=0.03, abs=0.02)


@pytest.mark.ci
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_padded_steps_are_replayed_too(kind, machine, tmp_path):
    settings = settings_in(tmp_path, kind, packing=False)
    plan, replayed = trained(settings, machine, tmp_path / "replayed", cuda_graphs=True)
    assert plan["cuda_graphs"]["value"], plan["cuda_graphs"]
    assert replayed == pytest.approx(trained(settings, machine, tmp_path / "eager")[1], rel=0.01)


@pytest.mark.ci
def test_a_kernel_that_waits_for_the_gpu_within_is_named(machine, tmp_path):
    engine = engine_for(settings_in(tmp_path, "qwen3_moe"), machine)
    steps = TrialSteps(engine.task, engine.model, engine.device, engine.task.train_set.load_batch(BatchIndexes.of([0])))
    obstacle = replay_obstacle(steps, replace(engine.device.plan.variant, cuda_graphs=True))
    if torch.cuda.get_device_capability()[0] in (9, 10):  # these have a kernel for all experts at once
        assert obstacle is None
    else:
        assert obstacle == "the step waits for the GPU, in aten._grouped_mm.default"


@pytest.mark.ci
def test_qlora_with_an_8_bit_optimizer_learns(machine, tmp_path):
    pytest.importorskip("bitsandbytes")
    _, losses = trained(settings_in(tmp_path), machine, tmp_path / "run", quantize="nf4", optimizer="adamw-8bit")
    assert losses[-1] < losses[0] - 0.3


def write_long_chats(path, count):
    return write_rows(path, [{"messages": turns(f"{row}?", "a" * (100 + 3 * row))} for row in range(count)])


WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
WIDE |= {"num_key_value_heads": 2, "head_dim": 64, "vocab_size": 4096, "use_sliding_window": False, "layer_types": None}


@pytest.mark.ci
def test_after_the_first_step_all_are_replayed_and_their_memory_is_not_called_fragmented(machine, tmp_path):
    settings = settings_in(tmp_path, write=write_long_chats, sizes=WIDE)
    engine = engine_for(settings, machine, MicroBatchConfig(1), cuda_graphs=True)
    batches = [engine.task.train_set.load_batch(BatchIndexes.of([row, row + 1])) for row in (0, 20, 40, 170, 0)]
    engine.step(batches[0], 1e-4)
    engine.graph_step.capture.warm_up = None
    assert all(engine.step(batch, 1e-4).isfinite() for batch in batches[1:])
    assert (engine.graph_step.failure, engine.graph_step.captured > 4) == (None, True)
    engine.device.release_cache()  # the peak is now that of a step which is only replayed
    memory = gpu_memory()
    memory = replace(memory, limit_bytes=memory.reserved_bytes)
    assert memory.graph_bytes > 0
    unexplained = memory.reserved_bytes - memory.graph_bytes
    assert fragmentation_warning(replace(memory, peak_bytes=unexplained), "default") is None
    assert fragmentation_warning(replace(memory, peak_bytes=unexplained, graph_bytes=0), "default")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.ci),
        *(
            pytest.param(each, marks=pytest.mark.release)
            for each in (
                {"lora": False},
                {"precision": "fp16"},
                {"quantize": "nf4"},
                {"kind": "phi3"},
                {"kind": "gemma3_text"},
            )
        ),
    ],
    ids=json.dumps,
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_estimate_is_within_a_tenth_of_the_peak(options, checkpointing, machine, tmp_path):
    gc.collect()  # an earlier test's engine would count towards the peak
    settings = settings_in(tmp_path, write=write_long_chats, sizes=WIDE, max_length=1024, **options)
    engine = engine_for(settings, machine, MicroBatchConfig(1, checkpointing))
    source = engine.task.train_set
    batch = source.load_batch(BatchIndexes.of([source.lengths.argmax()]))
    peak = peak_bytes(engine, batch)
    size = memory_estimate.ModelSize.of(engine.task._model.config)
    room = memory_estimate.Room(0, 1, True, engine.device.plan.precision.value)
    del engine
    gc.collect()
    peak -= torch.cuda.memory_allocated()  # cuBLAS's workspaces, which are large beside a model this small
    estimate = memory_estimate.peak_bytes(size, settings, room, batch.tokens, checkpointing=checkpointing)
    assert estimate == pytest.approx(peak, rel=0.1)


@pytest.mark.release
@pytest.mark.parametrize("options", [{}, {"quantize": "nf4"}])
def test_checking_the_saved_model_puts_no_second_copy_on_the_device(machine, options, tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 16}
    settings = settings_in(tmp_path, "llama", sizes=sizes, max_steps=1, sample_answers=0, lora_rank=2, **options)
    settings, added = replace(settings, data=write_chats(settings.data, 10), compile=False, cuda_graphs=False), []

    def save(*arguments, unmeasured=ResultSaver.save):
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), unmeasured(*arguments)
        added.append(torch.cuda.max_memory_allocated() - before)
        return result

    monkeypatch.setattr(ResultSaver, "save", save)
    monkeypatch.setattr("kiln.tasks.models.layers._HELD_AT_ONCE", 10**6)
    summary = fit(*open_task(replace(settings, out=tmp_path / "run"), None, machine), machine)
    assert summary["saved_model_error"] <= 0.05
    assert added[0] < (tmp_path / "model/model.safetensors").stat().st_size / 2
