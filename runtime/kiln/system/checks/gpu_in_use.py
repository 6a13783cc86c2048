"""Is another process using the GPU?"""

from kiln.system.checks.finding import Finding, size
from kiln.system.machine import Gpu

CHECK = "gpu-memory"
# The driver reserves a few percent of an idle GPU.
IDLE_FRACTION = 0.1


def check_occupancy(index: int, gpu: Gpu) -> Finding:
    used = gpu.total_bytes - gpu.free_bytes
    label = f"cuda:{index} ({gpu.name})"
    # A container does not see other containers' processes, only the memory that they hold.
    if not gpu.processes and used <= IDLE_FRACTION * gpu.total_bytes:
        return Finding(CHECK, "ok", f"{label} is idle.")
    holders = ", ".join(
        f"process {process.pid}" + (f" ({size(process.used_bytes)})" if process.used_bytes else "")
        for process in gpu.processes
    )
    return Finding(
        CHECK,
        "warning",
        f"{label} is in use by {holders or 'a process outside this container'}: "
        f"{size(gpu.free_bytes)} of {size(gpu.total_bytes)} is free.",
        "stop leftover processes (`nvidia-smi` on the host lists them), or select another GPU with "
        "CUDA_VISIBLE_DEVICES.",
    )
