"""The tuned path on a real GPU."""

import json
import re
from contextlib import closing, contextmanager

import pytest
import safetensors.torch
import torch

from kiln.data.loader import Loader
from kiln.observe.events import Stepped, Stream
from kiln.plan import Measurements
from kiln.settings import Settings
from kiln.system.machine import probe
from kiln.tasks.builtin import open_task
from kiln.trainer.planner import measure_workload
from kiln.trainer.progress import MetricsLogger
from kiln.trainer.schedule import make_schedule
from kiln.trainer.trials import calibrate
from tests.runtime.toy import PlainDescent, Points, Toy, engine_for, flat_weights, whole
from tests.runtime.training import Recorder, read_events, run_train, write_images

pytestmark = pytest.mark.gpu

RESNET = ("--model", "torchvision/resnet18", "--no-pretrained", "--image-size", 64, "--batch-size", 32)


@pytest.fixture(scope="module")
def machine():
    return probe()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data") / "photos", each=50, size=(96, 80))


@pytest.fixture
def ampere():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")


def train(*arguments, cwd, **variables):
    result = run_train("--json", "--nproc-per-node", 1, *arguments, cwd=cwd, **variables)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert summary["plan"]["device"]["value"] == "cuda:0"
    return summary, {name: choice["value"] for name, choice in summary["plan"].items()}


@contextmanager
def no_waiting_for_the_gpu():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.ci
def test_digits_train_on_the_tuned_path(tmp_path):
    summary, plan = train(cwd=tmp_path)
    modern = torch.cuda.get_device_capability() >= (8, 0)
    assert summary["val_accuracy"] >= 0.97
    assert (plan["precision"], plan["tf32"]) == ("bf16" if modern else "fp16", modern)
    assert all(plan[name] for name in ("cudnn_autotune", "channels_last", "fused_optimizer", "pin_memory"))
    assert plan["allocator"] == "expandable_segments:True" or "not supported" in summary["plan"]["allocator"]["reason"]


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.release
def test_other_precisions_learn(tmp_path, precision):
    summary, plan = train("--precision", precision, cwd=tmp_path)
    assert plan["precision"] == precision
    assert summary["val_accuracy"] >= 0.97


@pytest.mark.release
def test_a_calibrated_resnet_learns_and_loads_on_the_cpu(tmp_path, photos):
    from torchvision.models import resnet18

    summary, _ = train("--data", photos, *RESNET, "--max-steps", 200, "--out", "run", cwd=tmp_path)
    assert summary["val_accuracy"] == 1
    assert json.loads((tmp_path / "run/measurements.json").read_text())["trials"]
    assert [event["step"] for event in read_events(tmp_path / "run", "step")] == list(range(1, 201))
    resnet18(num_classes=3).load_state_dict(safetensors.torch.load_file(tmp_path / "run/model.safetensors"))


@pytest.mark.release
def test_compiling_works_beside_tf32(tmp_path, ampere):
    summary, plan = train("--compile", "on", cwd=tmp_path)
    assert (plan["compile"], plan["tf32"]) == (True, True), summary["plan"]["compile"]["reason"]
    assert summary["val_accuracy"] >= 0.97


@pytest.mark.release
@pytest.mark.gpu(inductor=True)
def test_a_broken_compiler_falls_back_to_eager(tmp_path, ampere):
    caches = {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    summary, plan = train("--compile", "on", cwd=tmp_path, CC="/bin/false", **caches)
    assert plan["compile"] is False
    assert summary["val_accuracy"] >= 0.97


@pytest.mark.release
def test_deterministic_runs_are_equal_whatever_the_workers(tmp_path, photos):
    for workers in (0, 4):
        arguments = ("--deterministic", "--max-steps", 12, "--workers", workers, "--out", workers)
        train("--data", photos, *RESNET, *arguments, cwd=tmp_path)
    assert (tmp_path / "0/model.safetensors").read_bytes() == (tmp_path / "4/model.safetensors").read_bytes()


@pytest.mark.release
@pytest.mark.gpu(counting=True)
def test_a_step_that_runs_out_of_memory_is_split(tmp_path, photos):
    fraction = 2**29 / torch.cuda.get_device_properties(0).total_memory
    arguments = ("--data", photos, *RESNET, "--image-size", 512, "--max-steps", 2, "--memory-fraction", fraction)
    summary, plan = train(*arguments, "--micro-batch-size", 32, "--cudnn-autotune", "off", cwd=tmp_path)
    assert summary["steps"] == 2
    assert plan["micro_batch_size"] < 32


@pytest.mark.parametrize(("memory", "low", "high"), [("conservative", 0.5, 0.8), ("aggressive", 0.7, 0.9)])
@pytest.mark.release
@pytest.mark.gpu(counting=True)
def test_the_micro_batch_fills_its_budget(tmp_path, photos, memory, low, high):
    """Within 4 GiB, which 135 such images overflow on any GPU."""
    fraction = 2**32 / torch.cuda.get_device_properties(0).total_memory
    arguments = ("--data", photos, *RESNET, "--image-size", 640, "--batch-size", 135, "--max-steps", 2)
    summary, _ = train(*arguments, "--memory", memory, "--memory-fraction", fraction, cwd=tmp_path)
    percent = re.match(r"the longest samples take (\d+)%", summary["plan"]["micro_batch_size"]["reason"])
    assert low <= int(percent[1]) / 100 <= high


@pytest.mark.release
def test_a_checkpoint_goes_from_the_gpu_to_the_cpu_and_back(tmp_path):
    for epochs, device in ((2, "cuda"), (4, "cpu"), (8, "cuda")):
        result = run_train("--json", "--epochs", epochs, "--device", device, "--out", "run", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert [event["step"] for event in read_events(tmp_path / "run", "resume")] == [46, 92]
    assert json.loads(result.stdout)["val_accuracy"] >= 0.97


@pytest.mark.release
def test_a_paused_run_ends_bit_equal(tmp_path, photos):
    arguments = ("--data", photos, *RESNET, "--deterministic", "--max-steps", 12, "--keep-weights", "last")
    assert run_train(*arguments, "--out", "paused", "--time-limit", "1s", cwd=tmp_path).returncode == 75
    for out in ("paused", "whole"):
        train(*arguments, "--out", out, cwd=tmp_path)
    assert (tmp_path / "paused/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("flag", ["--no-fsdp", "--fsdp"])
@pytest.mark.release
@pytest.mark.gpu(count=2)
def test_every_gpu_is_used(tmp_path, flag):
    summary, _ = train(flag, "--nproc-per-node", "auto", "--out", "run", cwd=tmp_path)
    assert read_events(tmp_path / "run", "start")[0]["ranks"] == torch.cuda.device_count()
    assert summary["val_accuracy"] >= 0.97


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_nothing_in_a_step_waits_for_the_gpu(machine, photos, precision):
    task, settings = open_task(Settings(data=photos, model="small-cnn"))
    engine, sampler = engine_for(task, machine, precision=precision), make_schedule(task, settings).sampler
    heard = Recorder()
    log = MetricsLogger(Stream([heard]))
    with closing(Loader(workers=2, prefetch=2, stage=engine.device.stage)) as loader:
        first, *others = loader.batches(task.train_set, map(sampler.batch_indexes, range(6)))
    assert first.tensors["pixels"].is_pinned()
    assert first.tensors["pixels"].dtype == torch.uint8
    engine.step(first, 1e-3)
    losses = []
    with no_waiting_for_the_gpu():
        for batch in others:
            losses.append(engine.step(batch, 1e-3))
            log.log_step(batch, losses[-1], engine.device, epoch=1, lr=1e-3)
    log.catch_up()
    assert [event.loss for event in heard.of(Stepped)] == [loss.item() for loss in losses]


def test_micro_batches_on_the_gpu_give_the_cpus_update(machine):
    batch = whole(Points(6, [1.0, 0.0, 7.0, 1.0, 1.0, 0.0]))
    on_cpu = engine_for(PlainDescent(6))
    on_gpu = engine_for(PlainDescent(6), machine, precision="fp32", tf32=False, micro_batch_size=4)
    for engine in on_cpu, on_gpu:
        engine.step(batch, 0.5)
    assert next(on_gpu.model.parameters()).is_cuda
    torch.testing.assert_close(flat_weights(on_gpu.model), flat_weights(on_cpu.model), atol=1e-4, rtol=0)


@pytest.mark.ci
def test_calibration_leaves_weights_and_the_gpus_random_state(machine):
    task, settings = Toy(stateful=True), Settings(max_steps=10**9, compile=False)
    model, schedule = task.build_model(), make_schedule(task, settings)
    weights, state = flat_weights(model), torch.cuda.get_rng_state()
    known = Measurements(workload=measure_workload(task, model, schedule.sampler.batch_indexes(0), schedule.steps))
    assert calibrate(task, model, schedule.sampler.batch_indexes(0), machine, settings, known, Stream([])).trials
    assert torch.equal(flat_weights(model), weights)
    assert torch.equal(torch.cuda.get_rng_state(), state)
