"""Is there a GPU, and if not, should there have been?"""

from dataclasses import replace

from kiln.system.checks.driver_faults import GIVE_A_GPU, explain_fault
from kiln.system.checks.finding import Finding, size
from kiln.system.machine import FaultKind, Gpu, Machine
from kiln.system.machine.visibility import hides_all_gpus

CHECK = "gpu"
# The only faults to expect on a machine with no NVIDIA software.
NOTHING_INSTALLED = {FaultKind.NO_LIBRARY, FaultKind.NO_BINDING}


def check_presence(machine: Machine, device: str = "auto") -> list[Finding]:
    if hides_all_gpus(machine.cuda_visible_devices):
        return [_hidden(machine, device)]
    signs = [*([f"--device is {device}"] if device.startswith("cuda") else []), *machine.gpu_signs]
    faults = [fault for fault in machine.faults if signs or fault.kind not in NOTHING_INSTALLED]
    if faults:
        findings = [explain_fault(fault, signs) for fault in faults]
        return [replace(finding, level="warning") for finding in findings] if healthy_gpu(machine, device) else findings
    if not machine.gpus:
        return [_absent(machine, signs)]
    count = len(machine.gpus)
    if int(device.partition(":")[2] or 0) >= count:
        choices = ", ".join(f"cuda:{index}" for index in range(count))
        return [Finding(CHECK, "error", f"--device is {device}, but there is no such GPU.", f"use one of: {choices}.")]
    return [_inventory(machine)]


def healthy_gpu(machine: Machine, device: str) -> Gpu | None:
    """The healthy GPU that cuda:N names when others are broken. Broken GPUs keep their indexes."""
    number = device.partition(":")[2]
    broken = [fault.card if fault.place is None else fault.place for fault in machine.faults]
    if not number or not broken or None in broken:
        return None
    places = [place for place in range(len(machine.gpus) + len(broken)) if place not in broken]
    return dict(zip(places, machine.gpus, strict=False)).get(int(number))


def _hidden(machine: Machine, device: str) -> Finding:
    setting = f"CUDA_VISIBLE_DEVICES={machine.cuda_visible_devices!r}"
    if device.startswith("cuda"):
        return Finding(CHECK, "error", f"--device is {device}, but {setting} hides every GPU.", "unset that variable.")
    return Finding(CHECK, "info", f"no GPU is visible ({setting}); using the CPU.")


def _absent(machine: Machine, signs: list[str]) -> Finding:
    if machine.card_count:
        return Finding(
            CHECK,
            "error",
            f"CUDA_VISIBLE_DEVICES={machine.cuda_visible_devices!r} selects no GPU ({machine.card_count} installed).",
            "unset it, or list each GPU once, by its UUID or its index in `nvidia-smi -L`. "
            "In a container the indexes start at 0.",
        )
    if signs:
        return Finding(CHECK, "error", f"{signs[0]}, but the driver shows no GPU.", GIVE_A_GPU)
    if machine.host_has_driver:
        # Not an error: a cluster also schedules CPU jobs on GPU nodes.
        cause = "no GPU was given to this container, though its host has NVIDIA's driver; using the CPU."
        return Finding(CHECK, "warning", cause, GIVE_A_GPU)
    return Finding(CHECK, "info", "no GPU found; using the CPU.")


def _inventory(machine: Machine) -> Finding:
    listed = "; ".join(
        f"cuda:{index} {gpu.name}, {size(gpu.free_bytes)} of {size(gpu.total_bytes)} free"
        for index, gpu in enumerate(machine.gpus)
    )
    return Finding(CHECK, "info", f"{listed}; driver {machine.driver}.")
