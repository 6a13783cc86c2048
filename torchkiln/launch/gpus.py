"""This machine's cards and driver."""

import json
import subprocess
import sys

from torchkiln.errors import MachineError
from torchkiln.matrix.gpus import GpuModel

_PATIENCE_SECONDS = 20


def machine_gpus() -> tuple[list[GpuModel], str | None]:
    """Asked in a child process, because a hung driver cannot be interrupted."""
    fix = "check that `nvidia-smi` works (a reboot often mends it), or name the cell yourself."
    child = subprocess.Popen([sys.executable, "-P", "-c", _ASK_NVML], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        answer, complaint = child.communicate(timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        raise MachineError(f"the NVIDIA driver did not answer in {_PATIENCE_SECONDS} s.", fix) from None
    if child.returncode:
        raise MachineError(f"the NVIDIA driver cannot be read: {complaint.decode().strip().splitlines()[-1]}", fix)
    cards, driver = json.loads(answer)
    return [GpuModel(name, f"{major}.{minor}") for name, (major, minor) in cards], driver if cards else None


_ASK_NVML = """
import json, pynvml as nvml
try:
    nvml.nvmlInit()
except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
    print("[[], null]")
else:
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    cards = [(nvml.nvmlDeviceGetName(card), nvml.nvmlDeviceGetCudaComputeCapability(card)) for card in handles]
    print(json.dumps([cards, nvml.nvmlSystemGetDriverVersion()]))
"""
