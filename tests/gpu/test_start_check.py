"""The start check on a real GPU."""

import json
import sys

import pytest
import torch

from kiln.system.machine import probe
from tests.gpu.support import run_python
from tests.runtime.system.checks.support import KILN_CHECK

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


def check(*arguments, **variables):
    result = run_python(*KILN_CHECK, "--json", *arguments, **variables)
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)["findings"]


def levels(findings, name):
    return [finding["level"] for finding in findings if finding["check"] == name]


def test_nvml_describes_the_gpus_that_cuda_shows():
    machine = probe()
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    assert machine.faults == ()
    assert sorted((gpu.uuid[4:], gpu.capability) for gpu in machine.gpus) == sorted(
        (str(gpu.uuid), (gpu.major, gpu.minor)) for gpu in gpus
    )


@pytest.mark.release
def test_the_full_check_passes():
    status, findings = check("--full")
    assert (status, [finding for finding in findings if finding["level"] == "error"]) == (0, [])
    assert levels(findings, "forward-backward") == ["ok"] * torch.cuda.device_count()
    assert levels(findings, "loader") + levels(findings, "transformers") + levels(findings, "collective") == ["ok"] * 3
    assert levels(findings, "compile") == ["ok" if torch.cuda.get_device_capability() >= (8, 0) else "info"], findings


@pytest.mark.ci
def test_a_gpu_chosen_by_uuid_is_the_only_one_tried():
    status, findings = check(CUDA_VISIBLE_DEVICES=probe().gpus[-1].uuid)
    assert (status, levels(findings, "forward-backward")) == (0, ["ok"])


@pytest.mark.release
def test_a_selection_of_no_gpu_fails():
    status, findings = check(CUDA_VISIBLE_DEVICES="99")
    assert (status, levels(findings, "gpu")) == (3, ["error"])


@pytest.mark.release
def test_memory_held_by_another_process_is_reported():
    held = torch.empty(torch.cuda.mem_get_info()[1] // 5, dtype=torch.uint8, device="cuda")
    try:
        status, findings = check()
    finally:
        del held
        torch.cuda.empty_cache()
    assert status == 0
    assert "warning" in levels(findings, "gpu-memory")


@pytest.mark.release
def test_train_below_the_entry_point_does_not_repeat_the_pass():
    script = (
        "from kiln.system.checks import gpu, require_usable_machine; del gpu.run_pass;"
        "print(len(require_usable_machine(device='cuda', out=None).gpus))"
    )
    result = run_python("-m", "kiln.entry", sys.executable, "-c", script)
    assert (result.returncode, result.stdout) == (0, f"{torch.cuda.device_count()}\n"), result.stderr
    assert result.stderr.count("info: cuda:0") == 1
