"""Divides the machine among concurrent trials."""

from typing import Any

from kiln.errors import InputError
from kiln.launch.rank import gpus_for
from kiln.settings import Settings
from kiln.system.machine import Machine


def slots_for(machine: Machine, settings: Settings, parallel: int | None) -> list[dict[str, Any]]:
    """For each concurrent trial, the settings that limit it to its part of the machine."""
    gpus = gpus_for(machine, settings.device)
    if (settings.nproc_per_node or 1) > 1:
        if (parallel or 1) > 1:
            raise InputError("--parallel needs trials of one process each.", "drop it, or --nproc-per-node.")
        return [{}]
    count = parallel or max(1, gpus)
    slots: list[dict[str, Any]] = [{"nproc_per_node": 1} for _ in range(count)]
    for number, slot in enumerate(slots):
        if gpus > 1:
            slot["device"] = f"cuda:{number % gpus}"
        if settings.metrics_port:
            slot["metrics_port"] = settings.metrics_port + number
        if count > 1 and not gpus and not settings.threads and not machine.omp_threads:
            slot["threads"] = max(1, int(machine.cpus / count))
        if count > 1 and settings.workers is None:
            slot["workers"] = min(16, max(1, int(machine.cpus / count * (0.75 if gpus else 0.25))))
        if 0 < gpus < count and not settings.memory_fraction:
            slot["memory_fraction"] = round(0.9 / -(-count // gpus), 3)
    return slots
