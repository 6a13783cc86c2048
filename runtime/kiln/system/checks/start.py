"""The start check as the entry point and `train` run it: each check runs once, and each finding is printed once."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path

from kiln.errors import InputError, MachineError
from kiln.system.checks import cached_results, gpu_presence
from kiln.system.checks.finding import Finding, errors
from kiln.system.checks.output_dir import check_output
from kiln.system.checks.run_all import run_checks
from kiln.system.checks.shared_memory import check_shared_memory
from kiln.system.checks.without_nvml import find_gpus
from kiln.system.machine import Gpu, Machine, probe


def require_usable_machine(*, device: str, out: Path | None) -> Machine:
    """Prints warnings. Raises MachineError for a GPU that is present or asked for but unusable."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise InputError(f"unknown device {device!r}.", "use auto, cpu, cuda or cuda:N.")
    if out is not None and (output := check_output(out)).level == "error":
        raise InputError(output.cause, output.fix)
    machine = probe()
    if device == "cpu":
        return machine
    if gpu := gpu_presence.healthy_gpu(machine, device):
        _print_once(gpu_presence.check_presence(machine, device))
        machine, device = _narrow_to(gpu, machine), "cuda:0"
    if _is_turned_off():
        machine, warnings = find_gpus(machine, device)
        _print_once(warnings)
        return machine
    rank = _local_rank()
    should_print = rank is None or (rank == 0 and not cached_results.exists())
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
    return replace(machine, gpus=(gpu,), faults=(), cuda_visible_devices=gpu.uuid, narrowed=True)


def _worth_printing(findings: list[Finding], machine: Machine) -> list[Finding]:
    if not machine.gpus:
        # Warnings about feeding a GPU would only bury the finding that there is none.
        return errors(findings) or [finding for finding in findings if finding.check == gpu_presence.CHECK]
    return [finding for finding in findings if finding.level != "ok"]


def _print_once(findings: list[Finding]) -> None:
    for finding in findings:
        if not cached_results.was_printed(finding):
            print(finding, file=sys.stderr, flush=True)
            cached_results.record_printed(finding)


def _is_turned_off() -> bool:
    return os.environ.get("KILN_SKIP_CHECK", "").lower() not in {"", "0", "false", "no", "off"}


def _local_rank() -> int | None:
    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdecimal() else None
