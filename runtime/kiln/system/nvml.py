"""The NVML calls themselves. Any of them can hang, so only a child process imports this."""

import json
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from kiln.system.machine import FaultKind, memory_bytes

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
    return {"version": version, "cards": [gpu for index in range(count) for gpu in _gpus_at(index)]}


def usage() -> list[dict[str, Any]]:
    pynvml.nvmlInit()
    return _usage()


def report_usage(seconds: float) -> None:
    """Prints one JSON line per interval, until standard input closes."""
    print(json.dumps(usage()), flush=True)
    while not select.select([sys.stdin], [], [], seconds)[0]:
        print(json.dumps(_usage()), flush=True)


def _usage() -> list[dict[str, Any]]:
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):
            gpus.append({"index": index} | _usage_of(pynvml.nvmlDeviceGetHandleByIndex(index)))
    return gpus


def _usage_of(handle: Any) -> dict[str, Any]:
    gauges: dict[str, Callable[[], float]] = {
        "utilization": lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100,
        "used_bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used,
        "total_bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        "temperature_celsius": lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
        "power_watts": lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    }
    gpu: dict[str, Any] = {
        "name": _text(pynvml.nvmlDeviceGetName(handle)),
        "uuid": _text(pynvml.nvmlDeviceGetUUID(handle)),
    }
    for name, read in gauges.items():
        with suppress(pynvml.NVMLError):  # MIG and vGPU devices report only some of these
            gpu[name] = read()
    return gpu


def _gpus_at(index: int) -> list[dict[str, Any]]:
    """One GPU, or its MIG instances."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        if not _is_mig_enabled(handle):
            return [_gpu(handle, capability)]
        parent = _text(pynvml.nvmlDeviceGetUUID(handle))
        slices = [{**_gpu(piece, capability), "mig_parent": parent} for piece in _slices(handle)]
        return slices or [{"fault": FaultKind.NO_MIG_SLICE.value, "card": index}]
    except pynvml.NVMLError as error:
        # A scheduler denies access to other jobs' GPUs, and CUDA does not count those.
        return [] if error.value == pynvml.NVML_ERROR_NO_PERMISSION else [{**_fault(error), "card": index}]


def _gpu(handle: Any, capability: tuple[int, int]) -> dict[str, Any]:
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
        # A GPU with no memory of its own uses the host's.
        return memory_bytes(), memory_bytes()
    return memory.total, memory.free


def _processes(handle: Any) -> list[tuple[int, int | None]]:
    try:
        return [(entry.pid, entry.usedGpuMemory) for entry in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
    except pynvml.NVMLError:
        # Old drivers lack the call and some containers are refused it; the GPU still works.
        return []


def _is_mig_enabled(handle: Any) -> bool:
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
