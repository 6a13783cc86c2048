"""This machine's GPUs and driver."""

import json
import subprocess
import sys

from torchkiln.errors import MachineError
from torchkiln.matrix.gpus import GpuModel

_TIMEOUT_SECONDS = 20


def machine_gpus() -> tuple[list[GpuModel], str | None]:
    """Queries NVML in a child process, because a hung driver cannot be interrupted."""
    fix = "check that `nvidia-smi` works (a reboot often fixes it), or name the cell yourself."
    child = subprocess.Popen([sys.executable, "-P", "-c", _ASK_NVML], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        output, errors = child.communicate(timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        raise MachineError(f"the NVIDIA driver did not respond in {_TIMEOUT_SECONDS} s.", fix) from None
    if child.returncode:
        raise MachineError(f"the NVIDIA driver cannot be read: {errors.decode().strip().splitlines()[-1]}", fix)
    gpus, driver = json.loads(output)
    return [GpuModel(name, f"{major}.{minor}") for name, (major, minor) in gpus], driver if gpus else None


_ASK_NVML = """
import json, pynvml as nvml
try:
    nvml.nvmlInit()
except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
    print("[[], null]")
else:
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    gpus = [(nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetCudaComputeCapability(handle)) for handle in handles]
    print(json.dumps([gpus, nvml.nvmlSystemGetDriverVersion()]))
"""
