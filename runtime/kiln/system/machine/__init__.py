"""Reads CPU quota, memory, shared memory and GPUs into one frozen record. Imports no torch."""

import os
from dataclasses import replace

from kiln.system.machine import cgroup, host, library_path
from kiln.system.machine.driver import read_driver
from kiln.system.machine.info import Fault, FaultKind, Gpu, GpuProcess, Machine
from kiln.system.machine.visibility import gpu_signs, visible_gpus

__all__ = ["Fault", "FaultKind", "Gpu", "GpuProcess", "Machine", "probe"]


def usable_cpus() -> float:
    return min([len(os.sched_getaffinity(0)), *cgroup.cpu_limits()])


def probe() -> Machine:
    """The machine as it is now. A driver that fails or hangs is recorded in `faults`."""
    driver = read_driver()
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = visible_gpus(driver.cards, selection)
    broken = tuple(replace(gpu, place=place) for place, gpu in enumerate(visible) if isinstance(gpu, Fault))
    search_path = os.environ.get("LD_LIBRARY_PATH", "")
    cpu_name, cpu_has_bf16 = host.cpu_model()
    return Machine(
        cpus=usable_cpus(),
        memory_bytes=min([host.memory_bytes(), *cgroup.memory_limits()]),
        shm_bytes=host.free_shm_bytes(),
        omp_threads=host.omp_threads(),
        cpu_name=cpu_name,
        cpu_has_bf16=cpu_has_bf16,
        has_compiler=host.has_compiler(),
        driver=driver.version,
        gpus=tuple(gpu for gpu in visible if isinstance(gpu, Gpu)),
        faults=(driver.fault,) if driver.fault else broken,
        card_count=len(driver.cards),
        cuda_visible_devices=selection,
        gpu_signs=gpu_signs(os.environ, host.gpu_device_files()),
        host_has_driver=host.has_nvidia_driver(),
        system_cuda_dirs=library_path.system_cuda_dirs(search_path),
        has_compat_driver=library_path.has_compat_driver(search_path),
    )
