"""Tasks with and without each fault. GPU readings are faked here, and real in tests/gpu."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from kiln.observe.events import Stepped, Warned
from kiln.observe.monitor import (
    GPU,
    GpuMemory,
    Growth,
    Monitor,
    StepWindow,
    Trend,
    fragmentation_warning,
    idle_gpu_warning,
    leak_warning,
    memory_pressure_warning,
)
from kiln.settings import Settings
from kiln.system.usage import GpuMonitor, read_usage
from kiln.trainer.fit import fit
from tests.faults.runs import Run
from tests.runtime.toy import Toy
from tests.runtime.training import CPU, read_events

PATIENT = Path(__file__).with_name("faulty_task.py")
MB, GB = 2**20, 2**30


def faulty_run(tmp_path, fault, steps):
    return Run(tmp_path, "run", "--task", PATIENT, "--max-steps", steps, "--workers", 1, PATIENT=fault)


def warnings_of(run):
    return [each["cause"] for each in run.events("warning") if "container's own" not in each["cause"]]


@pytest.mark.ci
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("leak", "memory is leaking in the training process"),
        ("hoarding-data", "memory is leaking in the data loader workers"),
        ("slow-data", "the CPU is starved: the loop waited for data"),
    ],
)
def test_a_fault_is_named_while_the_run_continues(tmp_path, fault, words):
    run = faulty_run(tmp_path, fault, 1000)
    with run.started() as process:
        process.wait_until(lambda: warnings_of(run), "a warning", every=0.2)
    assert [cause[: len(words)] for cause in warnings_of(run)] == [words]


@pytest.mark.ci
def test_a_healthy_task_gets_no_warning(tmp_path):
    run = faulty_run(tmp_path, "", 10_000)
    with run.started() as process:
        process.wait_until(lambda: len(run.events("resources")) > 4, "fifteen seconds", every=0.2)
    assert warnings_of(run) == [] and not (run.path / "out-of-memory.txt").exists()


def test_running_out_leaves_a_summary_that_names_the_tensors(tmp_path):
    run = faulty_run(tmp_path, "too-large", 20)
    assert "run/out-of-memory.txt" in run.finish(status=1)
    summary = (run.path / "out-of-memory.txt").read_text()
    assert "can't allocate memory" in summary and "× (5242880,) float32 on cpu" in summary


@pytest.mark.ci
def test_a_nearly_full_container_gets_its_summary_before_the_kill(tmp_path, monkeypatch):
    usage = replace(read_usage(), memory_bytes=95 * MB, memory_limit_bytes=100 * MB)
    assert memory_pressure_warning(replace(usage, memory_bytes=89 * MB)) is None
    monkeypatch.setattr("kiln.observe.monitor.read_usage", lambda cards: usage)
    fit(Toy(), Settings(out=tmp_path), CPU)
    assert any("nearly full, at 95 MB of 100 MB" in each["cause"] for each in read_events(tmp_path, "warning"))
    assert "nearly full" in (tmp_path / "out-of-memory.txt").read_text()


def first_growth(readings):
    trend = Trend()
    return next(filter(None, (trend.add(step, int(used)) for step, used in enumerate(readings))), None)


@pytest.mark.parametrize("seed", range(8))
def test_a_leak_is_found_under_any_noise_and_nothing_else_is(seed):
    rng = random.Random(seed)
    noise = [GB + rng.randrange(10 ** rng.randrange(6, 10)) for _ in range(12_000)]
    per_step, jump = 10 ** rng.uniform(5, 7), rng.randrange(12_000)
    growth = first_growth(used + per_step * step for step, used in enumerate(noise))
    assert growth.grown_bytes / (growth.last_step - growth.first_step) == pytest.approx(per_step, rel=0.5)
    assert first_growth(noise) is None
    assert first_growth(used + GB * (step > jump) for step, used in enumerate(noise)) is None
    assert first_growth(used + GB * (1 - 0.6**step) for step, used in enumerate(noise)) is None


def test_a_leak_s_warning_says_when_memory_runs_out():
    growth = Growth(10, 110, 100 * MB)
    assert "near step 1,144 of 5,000" in leak_warning(GPU, growth, step=120, steps=5000, free_bytes=GB).cause
    assert "the run ends before" in leak_warning(GPU, growth, step=120, steps=1000, free_bytes=GB).cause


def test_fragmentation_is_reserved_memory_that_no_step_needed():
    fragmented = GpuMemory(allocated_bytes=2 * GB, peak_bytes=10 * GB, reserved_bytes=20 * GB, limit_bytes=24 * GB)
    assert fragmentation_warning(replace(fragmented, peak_bytes=18 * GB), "default") is None
    assert "--allocator expandable_segments:True;" in fragmentation_warning(fragmented, "default").fix
    assert "garbage_collection_threshold" in fragmentation_warning(fragmented, "expandable_segments:True").fix


@pytest.mark.parametrize(
    ("waited", "busy", "words"),
    [(6, 0.4, "waited for data 60%"), (6, 0.95, None), (0.1, 0.1, "was busy 10%"), (0.1, 0.9, None)],
)
def test_a_gpu_is_starved_only_if_it_has_no_work(waited, busy, words):
    warning = idle_gpu_warning(StepWindow(100, 10, waited, [busy]), on_gpu=True, data_advice="raise --workers")
    assert warning is None if words is None else "the GPU is starved" in warning.cause and words in warning.cause


def test_a_cache_of_images_that_fills_is_no_leak_and_hides_none_that_continues(monkeypatch):
    heard, step = [], 0
    monkeypatch.setattr("kiln.observe.monitor.own_memory_bytes", lambda: step * 20 * MB)
    others = {"gpu_uuid": None, "gpu_memory": lambda: None, "data_advice": str, "on_memory_pressure": lambda: None}
    monitor = Monitor(heard.append, GpuMonitor(()), stored_images=lambda: min(step, 40), **others)
    for step in range(1, 60):
        monitor.handle(Stepped(step=step, epoch=1, loss=1, lr=1, samples=1, data_wait_seconds=0, time=step))
    (warning,) = [event for event in heard if isinstance(event, Warned) and "leaking" in event.cause]
    assert "from step 40 to 49" in warning.cause
