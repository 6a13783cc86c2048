"""Would a system CUDA be loaded in place of the one in torch's wheels?"""

from kiln.system.checks.finding import Finding
from kiln.system.machine import Machine

CHECK = "system-cuda"


def check_system_cuda(machine: Machine) -> Finding:
    if not machine.system_cuda_dirs:
        return Finding(CHECK, "ok", "no other CUDA is on LD_LIBRARY_PATH.")
    folders = ", ".join(machine.system_cuda_dirs)
    cause = f"LD_LIBRARY_PATH puts the CUDA libraries in {folders} ahead of torch's own."
    return Finding(CHECK, "warning", cause, f"remove {folders} from LD_LIBRARY_PATH: torch ships its own CUDA.")
