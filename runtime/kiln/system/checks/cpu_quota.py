"""Are there enough CPUs to feed the GPUs?"""

from kiln.system.checks.finding import Finding, size
from kiln.system.machine import Machine

CHECK = "cpu"
# One to drive the GPU, one to load its data.
CPUS_FOR_EACH_GPU = 2


def check_cpu_quota(machine: Machine) -> Finding:
    quota = f"this process may use {machine.cpus:.3g} CPU{'' if machine.cpus == 1 else 's'}"
    needed = max(1, CPUS_FOR_EACH_GPU * len(machine.gpus))
    if machine.cpus >= needed:
        return Finding(CHECK, "ok", f"{quota} and {size(machine.memory_bytes)} of memory.")
    effect = "the GPU will wait for data" if machine.gpus else "everything will be slow"
    fix = f"raise the CPU limit to {needed} or more (`docker run --cpus`, or the job's request)."
    return Finding(CHECK, "warning", f"{quota}, so {effect}.", fix)
