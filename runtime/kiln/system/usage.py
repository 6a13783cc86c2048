"""The current resource usage of the container and its GPUs."""

import json
import os
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from kiln.system import isolation
from kiln.system.machine import (
    NVML_SECONDS,
    SHM,
    Gpu,
    cpu_seconds,
    memory_bytes,
    memory_limits,
    memory_used,
    usable_cpus,
)

_SECONDS_BETWEEN_READINGS = 2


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
    shm_limit, shm, _ = shutil.disk_usage(SHM) if SHM.is_dir() else (0, 0, 0)
    received, sent = network_bytes()
    return Usage(
        cpu_seconds=round(cpu_seconds() or sum(os.times()[:4]), 3),
        cpus=usable_cpus(),
        memory_bytes=memory_used() or own_memory_bytes(),
        memory_limit_bytes=min([memory_bytes(), *memory_limits()]),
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


def read_gpus() -> tuple[GpuUsage, ...]:
    """Empty if the driver does not respond; `read_driver` gives the reason."""
    try:
        return tuple(GpuUsage(**gpu) for gpu in isolation.call("kiln.system.nvml:usage", seconds=NVML_SECONDS))
    except isolation.ChildFailed:
        return ()


class GpuMonitor:
    """Polls these GPUs in the background, so that no caller waits for the driver."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._uuids = {gpu.mig_parent or gpu.uuid for gpu in gpus}
        self._gpus: tuple[GpuUsage, ...] = ()
        self._read_at = 0.0
        self._child = isolation.start("kiln.system.nvml:report_usage", _SECONDS_BETWEEN_READINGS) if gpus else None
        if self._child:
            threading.Thread(target=self._listen, name="kiln-gauges", daemon=True).start()

    def latest(self) -> tuple[GpuUsage, ...]:
        return self._gpus if time.monotonic() - self._read_at < NVML_SECONDS else ()

    def close(self) -> None:
        if self._child:
            self._child.kill()

    def _listen(self) -> None:
        assert self._child and self._child.stdout
        with self._child, suppress(ValueError):
            for line in self._child.stdout:
                self._gpus = tuple(GpuUsage(**gpu) for gpu in json.loads(line) if gpu["uuid"] in self._uuids)
                self._read_at = time.monotonic()
