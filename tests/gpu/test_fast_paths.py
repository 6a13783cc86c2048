"""Data on the device, CUDA graphs and compiling by block, on a real GPU. Most stay in this process, for time."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from kiln.data.sampler import BatchIndexes
from kiln.data.vision.augment import ImageTransform
from kiln.plan import Measurements, MicroBatchConfig, make_plan
from kiln.settings import Settings
from kiln.system.machine import probe
from kiln.tasks.builtin import open_task
from kiln.trainer import cuda_graphs
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from kiln.trainer.fit import fit
from kiln.trainer.trials import max_pixel_difference
from tests.faults.runs import Folder
from tests.gpu.support import needs_real_timing, run_python
from tests.runtime.builtin_tasks import KINDS, settings_for, source_of
from tests.runtime.system.checks.support import KILN_CHECK
from tests.runtime.toy import NORMALIZED, Normalized, Points, whole
from tests.runtime.training import RUNTIME, run_train, stopped_at

pytestmark = pytest.mark.gpu

TIERS = {"crop": (), "text-classification": (), "causal-lm": ()}
UNCAPTURABLE_TASK = """
import torch
from tests.runtime.toy import Toy

class Uncapturable(Toy):
    def forward(self, model, batch):
        if torch.cuda.is_current_stream_capturing():
            batch["x"].sum().item()
        return super().forward(model, batch)

task = Uncapturable(stateful=True)
"""


@pytest.fixture(scope="module")
def machine():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    return probe()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield {"deterministic": True, "keep_weights": "last"}
    torch.use_deterministic_algorithms(False)


def values(summary):
    return {name: choice["value"] for name, choice in summary["plan"].items()}


@pytest.mark.parametrize("augment", ["crop", "shift", "none"])
@pytest.mark.release
def test_the_gpu_crops_as_the_host_does_also_beyond_two_gigabytes(augment):
    rng, device = np.random.default_rng(0), Device(make_plan(probe(), Settings(), Measurements()))
    images = [rng.integers(0, 256, (*rng.integers(200, 511, 2), 3), np.uint8) for _ in range(16)] * 1000
    source = source_of(images, ImageTransform(size=224, augment=augment), device.target)
    assert max_pixel_difference(source, BatchIndexes.of([*range(8), *range(15_992, 16_000)]), device) == 0


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=TIERS.get(kind, pytest.mark.ci)) for kind in KINDS])
def test_replays_across_stops_give_the_weights_of_steps_that_were_never_captured(
    kind, folder, machine, deterministic, tmp_path, monkeypatch
):
    asked = replace(settings_for(kind, folder), out=tmp_path / "run", cuda_graphs=True, epochs=8, **deterministic)
    stopped_at(2, *open_task(asked), machine)
    summary = fit(*open_task(asked), machine)
    assert values(summary)["cuda_graphs"], summary["plan"]["cuda_graphs"]
    assert values(summary)["data_on_device"] == (kind in ("crop", "shift", "mixed"))
    monkeypatch.setattr(cuda_graphs, "capture_on", lambda device: cuda_graphs.NoCapture())
    fit(*open_task(replace(asked, out=tmp_path / "whole", data_on_device=False)), machine)
    assert Folder(asked.out).outcome() == Folder(tmp_path / "whole").outcome()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.release)])
@pytest.mark.parametrize("kind", NORMALIZED)
def test_a_replay_with_checkpointing_updates_batch_norm_statistics_once(kind, compiled, machine):
    torch.compiler.reset()
    engines, task = [], Normalized(kind)
    for on in (False, True):
        plan = make_plan(machine, Settings(precision="fp32", gradient_checkpointing=on), Measurements())
        variant = replace(plan.variant, cuda_graphs=on, compile=on and compiled)
        torch.manual_seed(0)
        micro_batch = MicroBatchConfig(8, checkpointing=on)
        engines.append(Engine(task, task.build_model().cuda(), Device(plan), variant, lr=0.01, micro_batch=micro_batch))
    for engine in engines * 6:
        engine.step(whole(Points(8)), lr=0.01)
    plain, recomputed = (engine.model.state_dict() for engine in engines)
    assert engines[1].graph_step.captured == 1
    assert {int(count) for name, count in recomputed.items() if name.endswith("num_batches_tracked")} == {6}
    torch.testing.assert_close(recomputed, plain, atol=1e-3, rtol=1e-3)


@pytest.mark.release
@needs_real_timing
def test_with_no_flags_a_small_model_is_replayed_and_learns(machine, tmp_path):
    summary = fit(*open_task(Settings(out=tmp_path, epochs=10)), machine)
    assert values(summary)["cuda_graphs"] and values(summary)["data_on_device"], summary["plan"]
    assert summary["val_accuracy"] >= 0.97


@pytest.mark.release
@needs_real_timing
def test_without_graphs_a_small_model_is_limited_by_the_host(machine, tmp_path):
    summary = fit(*open_task(Settings(out=tmp_path, max_steps=10_000, cuda_graphs=False, compile=False)), machine)
    assert summary["limit"]["by"] == "host", summary["limit"]


@pytest.mark.parametrize("mode", ["default", pytest.param("max-autotune", marks=pytest.mark.release)])
@pytest.mark.filterwarnings("error:The AccumulateGrad node's stream")
@pytest.mark.ci
def test_compiled_blocks_are_replayed(mode, machine, tmp_path):
    import transformers

    asked = replace(settings_for("text-classification", tmp_path), pretrained=False, out=tmp_path / "run")
    transformers.AutoConfig.from_pretrained(asked.model, num_hidden_layers=3).save_pretrained(asked.model)
    summary = fit(*open_task(replace(asked, compile=True, compile_mode=mode, cuda_graphs=True)), machine)
    assert [values(summary)[name] for name in ("compile", "compile_mode", "cuda_graphs")] == [True, mode, True], summary


@pytest.mark.ci
def test_a_capture_that_cuda_refuses_ends_in_an_eager_run(machine, tmp_path):
    (tmp_path / "task.py").write_text(UNCAPTURABLE_TASK)
    flags = ("--task", "task.py", "--cuda-graphs", "on", "--nproc-per-node", 1, "--json")
    result = run_train(*flags, cwd=tmp_path, PYTHONPATH=str(RUNTIME.parent))
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["status"], values(summary)["cuda_graphs"]) == ("done", False)
    assert "restarting from the last checkpoint: CUDA graphs failed" in result.stderr


@pytest.mark.release
def test_the_full_check_finds_every_fast_path_right(machine):
    rows = json.loads(run_python(*KILN_CHECK, "--full", "--json").stdout)["fast_paths"]
    assert [row for row in rows if row["result"] != "ok"] == []
