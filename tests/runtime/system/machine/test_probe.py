"""The probe, through the real pynvml and the stub library."""

import os
from pathlib import Path

import pynvml
import pytest

from kiln.system import machine as cgroup
from kiln.system import machine as host
from kiln.system.machine import FaultKind, Gpu, GpuProcess, probe
from tests.runtime.nvml_stub import GB, Card, stub_environment, uuid_of
from tests.runtime.system.checks.support import needs_no_gpu, run_python, use_stub

pytestmark = pytest.mark.usefixtures("environ")


def test_reads_each_gpu_and_its_processes():
    use_stub(Card("Tesla T4", (7, 5), 16 * GB), Card(used_bytes=5 * GB, pid=77), driver="535.104.05")
    machine = probe()
    assert (machine.driver, machine.faults) == ("535.104.05", ())
    assert machine.gpus[0] == Gpu(
        name="Tesla T4", uuid=uuid_of(0), capability=(7, 5), total_bytes=16 * GB, free_bytes=16 * GB
    )
    assert machine.gpus[1].free_bytes == 19 * GB
    assert machine.gpus[1].processes == (GpuProcess(pid=77, used_bytes=5 * GB),)


def test_follows_cuda_visible_devices(environ):
    use_stub(Card(), Card(), Card())
    environ["CUDA_VISIBLE_DEVICES"] = "2,0"
    machine = probe()
    assert [gpu.uuid for gpu in machine.gpus] == [uuid_of(2), uuid_of(0)]
    assert machine.gpu_count == 3


def test_a_mig_slice_has_its_own_memory_and_its_gpus_capability(environ):
    use_stub(Card("NVIDIA A100", (8, 0), 70 * GB, mig_slices=3))
    environ["CUDA_VISIBLE_DEVICES"] = "MIG-0-2"
    (gpu,) = probe().gpus
    assert (gpu.uuid, gpu.total_bytes, gpu.capability, gpu.mig_parent) == ("MIG-0-2", 10 * GB, (8, 0), uuid_of(0))


def test_a_gpu_without_memory_of_its_own_has_the_hosts():
    use_stub(Card(total_bytes=0))
    assert probe().gpus[0].total_bytes == host.memory_bytes()


def test_another_jobs_gpu_is_not_numbered(environ):
    use_stub(Card(error=pynvml.NVML_ERROR_NO_PERMISSION), Card())
    environ["CUDA_VISIBLE_DEVICES"] = "0"
    machine = probe()
    assert ([gpu.uuid for gpu in machine.gpus], machine.faults) == ([uuid_of(1)], ())


@pytest.mark.parametrize(
    ("stub_gpu", "kind"),
    [(Card(error=pynvml.NVML_ERROR_GPU_IS_LOST), FaultKind.LOST), (Card(mig_slices=0), FaultKind.NO_MIG_SLICE)],
)
def test_a_broken_gpu_is_a_fault_only_while_it_is_visible(environ, stub_gpu, kind):
    use_stub(Card(), stub_gpu)
    assert [(fault.kind, fault.card) for fault in probe().faults] == [(kind, 1)]
    environ["CUDA_VISIBLE_DEVICES"] = "0"
    assert probe().faults == ()


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"init_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, FaultKind.MISMATCH),
        ({"init_error": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}, FaultKind.NOT_LOADED),
        ({"init_error": pynvml.NVML_ERROR_NO_PERMISSION}, FaultKind.NO_PERMISSION),
        ({"init_error": pynvml.NVML_ERROR_UNKNOWN}, FaultKind.OTHER),
        ({"crash": True}, FaultKind.OTHER),
    ],
)
def test_a_failing_driver_is_recorded(settings, kind):
    use_stub(Card(), **settings)
    machine = probe()
    assert (machine.gpus, [fault.kind for fault in machine.faults]) == ((), [kind])


def test_a_hung_driver_is_given_up_and_leaves_no_process(environ, tmp_path):
    use_stub(Card(), hang=True, log=tmp_path / "log")
    environ["KILN_CHECK_TIMEOUT"] = "3"
    assert [fault.kind for fault in probe().faults] == [FaultKind.HUNG]
    assert not Path("/proc", (tmp_path / "log").read_text().strip()).exists()


@needs_no_gpu
def test_a_machine_without_the_library():
    machine = probe()
    assert (machine.driver, machine.gpus) == (None, ())
    assert [fault.kind for fault in machine.faults] == [FaultKind.NO_LIBRARY]


def test_the_lowest_limit_wins(monkeypatch):
    monkeypatch.setattr(cgroup, "cpu_limits", lambda: [0.5, 4096])
    monkeypatch.setattr(cgroup, "memory_limits", lambda: [2**62])
    machine = probe()
    assert (machine.cpus, machine.memory_bytes) == (0.5, host.memory_bytes())


def test_affinity_limits_the_cpus_and_torch_stays_unimported():
    script = (
        f"import os, sys; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]);"
        "from kiln.system.machine import probe;"
        "machine = probe(); print(machine.cpus <= 1, len(machine.gpus), 'torch' in sys.modules)"
    )
    assert run_python("-c", script, **stub_environment([Card()])).stdout == "True 1 False\n"
