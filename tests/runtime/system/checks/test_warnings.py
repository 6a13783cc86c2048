"""The checks that can only warn."""

import pytest

from kiln.system.checks import check_cpu_quota, check_occupancy
from kiln.system.checks.failures import check_shared_memory, check_system_cuda
from kiln.system.machine import GpuProcess
from tests.runtime.nvml_stub import GB
from tests.runtime.system.checks.support import gpu, machine


@pytest.mark.parametrize(
    ("finding", "level", "words"),
    [
        (check_shared_memory(machine(shm_bytes=64 * 2**20)), "warning", "--shm-size"),
        (check_shared_memory(machine(shm_bytes=GB)), "ok", "1.0 GB"),
        (check_cpu_quota(machine(cpus=3, gpus=(gpu(), gpu()))), "warning", "4 or more"),
        (check_cpu_quota(machine(cpus=4, gpus=(gpu(), gpu()))), "ok", "4 CPUs"),
        (check_cpu_quota(machine(cpus=0.5)), "warning", "0.5 CPUs"),
        (check_occupancy(0, gpu(free_bytes=23 * GB)), "ok", "idle"),
        (check_occupancy(0, gpu(free_bytes=4 * GB)), "warning", "outside this container: 4.0 GB of 24.0 GB"),
        (check_occupancy(1, gpu(processes=(GpuProcess(pid=7, used_bytes=GB),))), "warning", "process 7 (1.0 GB)"),
        (check_occupancy(1, gpu(processes=(GpuProcess(pid=7, used_bytes=None),))), "warning", "process 7:"),
        (check_system_cuda(machine()), "ok", "no other CUDA"),
        (check_system_cuda(machine(system_cuda_dirs=("/opt/cuda/lib64",))), "warning", "remove /opt/cuda/lib64 from"),
    ],
)
def test_verdict(finding, level, words):
    assert finding.level == level
    assert words in str(finding)
