"""The current resource usage of the container and its GPUs."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass

import psutil

from kiln.system.machine import cgroup, host


@dataclass(frozen=True, kw_only=True)
class GpuUsage:
    """A field is None if the GPU does not report it."""

    index: int
    """As nvidia-smi numbers it."""
    name: str
    uuid: str
    utilization: float | None = None
    """From 0 to 1."""
    used_bytes: int | None = None
    total_bytes: int | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None


@dataclass(frozen=True, kw_only=True)
class Usage:
    cpu_seconds: float
    """A counter, as are the network's bytes."""
    cpus: float
    memory_bytes: int
    memory_limit_bytes: int
    shm_bytes: int
    shm_limit_bytes: int
    received_bytes: int
    sent_bytes: int
    cards: tuple[GpuUsage, ...] = ()


def read_usage(cards: tuple[GpuUsage, ...] = ()) -> Usage:
    """Without a cgroup, CPU and memory are those of this process."""
    shm_limit, shm, _ = shutil.disk_usage(host.SHM) if host.SHM.is_dir() else (0, 0, 0)
    received, sent = network_bytes()
    return Usage(
        cpu_seconds=round(cgroup.cpu_seconds() or sum(os.times()[:4]), 3),
        cpus=min([len(os.sched_getaffinity(0)), *cgroup.cpu_limits()]),
        memory_bytes=cgroup.memory_used() or own_memory_bytes(),
        memory_limit_bytes=min([host.memory_bytes(), *cgroup.memory_limits()]),
        shm_bytes=shm,
        shm_limit_bytes=shm_limit,
        received_bytes=received,
        sent_bytes=sent,
        cards=cards,
    )


def own_memory_bytes(pid: int | None = None) -> int:
    """Resident memory without mapped files, which the kernel can drop."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def network_bytes() -> tuple[int, int]:
    """Received and sent, on every interface but loopback."""
    with suppress(OSError):
        counters = [each for name, each in psutil.net_io_counters(pernic=True).items() if name != "lo"]
        return sum(each.bytes_recv for each in counters), sum(each.bytes_sent for each in counters)
    return 0, 0
