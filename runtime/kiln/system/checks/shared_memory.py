"""Is there room in /dev/shm for a DataLoader's workers and for NCCL?"""

from kiln.system.checks.finding import Finding, size
from kiln.system.machine import Machine

CHECK = "shared-memory"
ENOUGH_BYTES = 512 * 2**20
MORE_SHARED_MEMORY = "start the container with `--shm-size 8g`; on Kubernetes, mount a Memory emptyDir at /dev/shm."


def check_shared_memory(machine: Machine) -> Finding:
    free = f"shared memory (/dev/shm) has {size(machine.shm_bytes)} free"
    if machine.shm_bytes >= ENOUGH_BYTES:
        return Finding(CHECK, "ok", f"{free}.")
    cause = f"{free}: `train` can load data with that, but your own DataLoader workers or NCCL may crash."
    return Finding(CHECK, "warning", cause, MORE_SHARED_MEMORY)
