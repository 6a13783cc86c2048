"""With KILN_SKIP_CHECK set, an NVML failure is not fatal: the GPUs are found through torch."""

from dataclasses import replace

from kiln.errors import MachineError
from kiln.system.checks.cuda_failures import gist
from kiln.system.checks.finding import Finding
from kiln.system.checks.gpu_presence import CHECK, check_presence
from kiln.system.machine import Machine, driver, isolation


def find_gpus(machine: Machine, device: str) -> tuple[Machine, list[Finding]]:
    """The machine to train on, and the warnings that go with it."""
    fault = check_presence(machine, device)[0]
    if fault.level == "info":
        return machine, []
    try:
        gpus, reason = driver.read_gpus_through_torch(), "its device count is 0"
    except isolation.ChildFailed as error:
        gpus, reason = (), gist(str(error))
    if device != "auto" and int(device.partition(":")[2] or 0) >= len(gpus):
        raise MachineError(
            f"{fault.cause} torch cannot open {device} either" + ("." if gpus else f": {reason}."), fault.fix
        )
    outcome = "Using the GPUs that torch finds." if gpus else f"Using the CPU, as torch cannot open a GPU: {reason}."
    return replace(machine, gpus=gpus), [Finding(CHECK, "warning", f"{fault.cause} {outcome}", fault.fix)]
