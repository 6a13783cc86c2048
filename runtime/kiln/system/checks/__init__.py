"""The start check, as the entry point and `train` run it. Each check returns findings with a cause and a fix."""

import errno
import os
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from kiln.errors import Finding, InputError, MachineError, errors, size
from kiln.system.checks.failures import check_shared_memory, check_system_cuda
from kiln.system.checks.gpu import (
    PRESENCE,
    check_presence,
    find_gpus,
    has_checked_before,
    healthy_gpu,
    record_printed,
    was_printed,
)
from kiln.system.environment import nearest_existing
from kiln.system.machine import Gpu, Machine, probe

_CPU = "cpu"
# One to drive the GPU, one to load its data.
CPUS_FOR_EACH_GPU = 2

_OUTPUT = "output"

_GPU_MEMORY = "gpu-memory"
# The driver reserves a few percent of an idle GPU.
IDLE_FRACTION = 0.1

__all__ = ["require_usable_machine", "warn_about_machine"]


def check_cpu_quota(machine: Machine) -> Finding:
    quota = f"this process may use {machine.cpus:.3g} CPU{'' if machine.cpus == 1 else 's'}"
    needed = max(1, CPUS_FOR_EACH_GPU * len(machine.gpus))
    if machine.cpus >= needed:
        return Finding(_CPU, "ok", f"{quota} and {size(machine.memory_bytes)} of memory.")
    effect = "the GPU will wait for data" if machine.gpus else "everything will be slow"
    fix = f"raise the CPU limit to {needed} or more (`docker run --cpus`, or the job's request)."
    return Finding(_CPU, "warning", f"{quota}, so {effect}.", fix)


def check_output(out: Path) -> Finding:
    """Writes a temporary file, since permission bits do not reveal a full disk or a quota."""
    try:
        with tempfile.TemporaryFile(dir=nearest_existing(out), buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return Finding(_OUTPUT, "error", f"cannot write the output folder {out}: {error.strerror}.", _fix(error))
    return Finding(_OUTPUT, "ok", f"the output folder {out} is writable.")


def _fix(error: OSError) -> str:
    if error.errno in {errno.ENOSPC, errno.EDQUOT}:
        return "free some space there, or set --out to a folder on another disk."
    if error.errno in {errno.EACCES, errno.EPERM, errno.EROFS}:
        return f'set --out to a folder that user {os.getuid()} can write to, or mount one: -v "$PWD:/workspace".'
    return "set --out to a folder, or to a new name inside an existing folder."


def check_occupancy(index: int, gpu: Gpu) -> Finding:
    used = gpu.total_bytes - gpu.free_bytes
    label = f"cuda:{index} ({gpu.name})"
    # A container does not see other containers' processes, only the memory that they hold.
    if not gpu.processes and used <= IDLE_FRACTION * gpu.total_bytes:
        return Finding(_GPU_MEMORY, "ok", f"{label} is idle.")
    holders = ", ".join(
        f"process {process.pid}" + (f" ({size(process.used_bytes)})" if process.used_bytes else "")
        for process in gpu.processes
    )
    return Finding(
        _GPU_MEMORY,
        "warning",
        f"{label} is in use by {holders or 'a process outside this container'}: "
        f"{size(gpu.free_bytes)} of {size(gpu.total_bytes)} is free.",
        "stop leftover processes (`nvidia-smi` on the host lists them), or select another GPU with "
        "CUDA_VISIBLE_DEVICES.",
    )


def run_checks(machine: Machine, device: str = "auto", *, again: bool = False) -> list[Finding]:
    """`device` is "auto" or "cuda" for every visible GPU, or "cuda:N" for one."""
    findings = check_presence(machine, device)
    if machine.gpus and not errors(findings):
        # Imported here, so that a container with no GPU starts quickly.
        from kiln.system.checks.gpu import check_gpus

        _, _, number = device.partition(":")
        indexes = [int(number)] if number else range(len(machine.gpus))
        findings += [check_occupancy(index, machine.gpus[index]) for index in indexes]
        findings += [check_system_cuda(machine), *check_gpus(machine, indexes, again=again)]
    return [*findings, check_shared_memory(machine), check_cpu_quota(machine)]


def require_usable_machine(*, device: str, out: Path | None) -> Machine:
    """Prints warnings. Raises MachineError for a GPU that is present or asked for but unusable."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise InputError(f"unknown device {device!r}.", "use auto, cpu, cuda or cuda:N.")
    if out is not None and (output := check_output(out)).level == "error":
        raise InputError(output.cause, output.fix)
    machine = probe()
    if device == "cpu":
        return machine
    if gpu := healthy_gpu(machine, device):
        _print_once(check_presence(machine, device))
        machine, device = _narrow_to(gpu, machine), "cuda:0"
    if _is_turned_off():
        machine, warnings = find_gpus(machine, device)
        _print_once(warnings)
        return machine
    rank = _local_rank()
    should_print = rank is None or (rank == 0 and not has_checked_before())
    if rank is not None and machine.gpus and not machine.faults and ":" not in device:
        device = f"cuda:{rank % len(machine.gpus)}"  # each rank checks its own GPU
    findings = run_checks(machine, device)
    if should_print:
        _print_once([finding for finding in _worth_printing(findings, machine) if finding.level != "error"])
    if failures := errors(findings):
        raise MachineError(failures[0].cause, f"{failures[0].fix} To train on the CPU anyway, pass --device cpu.")
    return machine


def warn_about_machine() -> None:
    """Only warns: the user may need this shell or command to fix the machine."""
    if not _is_turned_off():
        machine = probe()
        findings = _worth_printing(run_checks(machine), machine)
        _print_once(
            [replace(finding, level="warning") if finding.level == "error" else finding for finding in findings]
        )


def warn_about_shared_memory(machine: Machine) -> None:
    """For a user's script, whose DataLoader needs shared memory even without a GPU."""
    if not _is_turned_off() and (finding := check_shared_memory(machine)).level != "ok":
        _print_once([finding])


def _narrow_to(gpu: Gpu, machine: Machine) -> Machine:
    """By UUID, since CUDA may or may not give a broken GPU an index."""
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
    return replace(machine, gpus=(gpu,), faults=(), cuda_visible_devices=gpu.uuid, sees_one_gpu=True)


def _worth_printing(findings: list[Finding], machine: Machine) -> list[Finding]:
    if not machine.gpus:
        # Warnings about feeding a GPU would only bury the finding that there is none.
        return errors(findings) or [finding for finding in findings if finding.check == PRESENCE]
    return [finding for finding in findings if finding.level != "ok"]


def _print_once(findings: list[Finding]) -> None:
    for finding in findings:
        if not was_printed(finding):
            print(finding, file=sys.stderr, flush=True)
            record_printed(finding)


def _is_turned_off() -> bool:
    return os.environ.get("KILN_SKIP_CHECK", "").lower() not in {"", "0", "false", "no", "off"}


def _local_rank() -> int | None:
    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdecimal() else None
