"""The diagnoses and the readings on a real GPU."""

import json
from pathlib import Path

import pytest

from tests.runtime.training import read_events, run_train

pytestmark = pytest.mark.gpu

PATIENT = Path(__file__).parents[1] / "runtime/observe/faulty_task.py"
MOSTLY_IDLE = pytest.mark.gpu(utilization=10)


def train(fault, *flags, cwd, steps=400):
    flags = "--task", PATIENT, "--out", "run", "--nproc-per-node", 1, "--max-steps", steps, "--compile", "off", *flags
    result = run_train("--json", *flags, cwd=cwd, PATIENT=fault)
    return result, " ".join(event["cause"] for event in read_events(cwd / "run", "warning"))


@pytest.mark.parametrize(
    ("fault", "flags", "words", "not_these"),
    [
        ("leak", (), "leaking on the GPU", "fragmented"),
        ("fragments", ("--allocator", "default"), "fragmented", "leaking"),
        pytest.param(
            "slow-data", ("--workers", 1), "the GPU is starved: the loop waited", "leaking", marks=MOSTLY_IDLE
        ),
    ],
)
@pytest.mark.release
def test_a_fault_is_named(tmp_path, fault, flags, words, not_these):
    result, warnings = train(fault, *flags, cwd=tmp_path, steps=260)
    assert result.returncode == 0, result.stderr
    assert words in warnings and not_these not in warnings


@pytest.mark.release
@MOSTLY_IDLE
def test_the_allocator_setting_cures_the_fragments_and_the_gpu_is_read(tmp_path):
    result, warnings = train("fragments", "--allocator", "expandable_segments:True", "--price", 20, cwd=tmp_path)
    assert "fragmented" not in warnings and "leaking" not in warnings
    reading = read_events(tmp_path / "run", "resources")[-1]
    assert 0 < reading["allocated_bytes"] <= reading["reserved_bytes"] <= reading["cards"][0]["used_bytes"]
    assert json.loads(result.stdout)["cost"]["cheaper_card"] == "RTX 3090"


@pytest.mark.ci
def test_running_out_leaves_torch_s_summary(tmp_path):
    assert train("too-large", cwd=tmp_path, steps=20)[0].returncode == 1
    assert "PyTorch CUDA memory summary" in (tmp_path / "run/out-of-memory.txt").read_text()


@pytest.mark.release
def test_a_command_is_read_from_outside_and_its_running_out_is_named(tmp_path):
    script = "import time, torch\nkept = torch.ones(2**28, device='cuda')\ntime.sleep(10)\nkept.new_empty(2**40)"
    (tmp_path / "mine.py").write_text(script)
    result = run_train("--out", "run", "mine.py", cwd=tmp_path)
    assert (result.returncode, "mine.py ran out of GPU memory" in result.stderr) == (1, True), result.stderr
    assert read_events(tmp_path / "run", "end")[0]["summary"]["peak_memory_bytes"] > 2**30
