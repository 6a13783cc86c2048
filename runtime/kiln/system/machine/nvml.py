"""The NVML calls themselves. Any of them can hang, so only a child process imports this."""

import json
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from kiln.system.machine.host import memory_bytes
from kiln.system.machine.info import FaultKind

FAULTS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: FaultKind.NO_LIBRARY,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: FaultKind.NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: FaultKind.MISMATCH,
    pynvml.NVML_ERROR_NO_PERMISSION: FaultKind.NO_PERMISSION,
    pynvml.NVML_ERROR_GPU_IS_LOST: FaultKind.LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED: FaultKind.LOST,
}


def describe() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        version = _text(pynvml.nvmlSystemGetDriverVersion())
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return _fault(error)
    return {"version": version, "cards": [card for index in range(count) for card in _cards_at(index)]}


def usage() -> list[dict[str, Any]]:
    pynvml.nvmlInit()
    return _usage()


def report_usage(seconds: float) -> None:
    """A line every so many seconds, until standard input ends."""
    print(json.dumps(usage()), flush=True)
    while not select.select([sys.stdin], [], [], seconds)[0]:
        print(json.dumps(_usage()), flush=True)


def _usage() -> list[dict[str, Any]]:
    cards = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):
            cards.append({"index": index} | _usage_of(pynvml.nvmlDeviceGetHandleByIndex(index)))
    return cards


def _usage_of(handle: Any) -> dict[str, Any]:
    gauges: dict[str, Callable[[], float]] = {
        "utilization": lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100,
        "used_bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used,
        "total_bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        "temperature_celsius": lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
        "power_watts": lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    }
    card: dict[str, Any] = {
        "name": _text(pynvml.nvmlDeviceGetName(handle)),
        "uuid": _text(pynvml.nvmlDeviceGetUUID(handle)),
    }
    for name, read in gauges.items():
        with suppress(pynvml.NVMLError):  # sliced and virtual cards tell only some
            card[name] = read()
    return card


def _cards_at(index: int) -> list[dict[str, Any]]:
    """One card, or its MIG slices."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        if not _is_sliced(handle):
            return [_card(handle, capability)]
        parent = _text(pynvml.nvmlDeviceGetUUID(handle))
        slices = [{**_card(piece, capability), "mig_parent": parent} for piece in _slices(handle)]
        return slices or [{"fault": FaultKind.NO_MIG_SLICE.value, "card": index}]
    except pynvml.NVMLError as error:
        # A scheduler denies a job the cards of other jobs, and CUDA does not number those.
        return [] if error.value == pynvml.NVML_ERROR_NO_PERMISSION else [{**_fault(error), "card": index}]


def _card(handle: Any, capability: tuple[int, int]) -> dict[str, Any]:
    total, free = _memory(handle)
    return {
        "name": _text(pynvml.nvmlDeviceGetName(handle)),
        "uuid": _text(pynvml.nvmlDeviceGetUUID(handle)),
        "capability": capability,
        "total_bytes": total,
        "free_bytes": free,
        "processes": _processes(handle),
    }


def _memory(handle: Any) -> tuple[int, int]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        # A card with no memory of its own uses the host's.
        return memory_bytes(), memory_bytes()
    return memory.total, memory.free


def _processes(handle: Any) -> list[tuple[int, int | None]]:
    try:
        return [(entry.pid, entry.usedGpuMemory) for entry in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
    except pynvml.NVMLError:
        # Old drivers lack the call and some containers are refused it; the card still works.
        return []


def _is_sliced(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError:
        return False


def _slices(handle: Any) -> list[Any]:
    slices = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
        except pynvml.NVMLError as error:
            if error.value not in {pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION}:
                raise
    return slices


def _fault(error: Any) -> dict[str, Any]:
    return {"fault": FAULTS.get(error.value, FaultKind.OTHER).value, "detail": f"NVML error {error.value}, {error}"}


def _text(value: str | bytes) -> str:
    """Older bindings return bytes."""
    return value.decode() if isinstance(value, bytes) else value
