"""The start check as the entry point and `train` run it: each thing is tried once, and said once."""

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
    if card := gpu_presence.spared_gpu(machine, device):
        _say(gpu_presence.check_presence(machine, device))
        machine, device = _narrow_to(card, machine), "cuda:0"
    if _is_turned_off():
        machine, warnings = find_gpus(machine, device)
        _say(warnings)
        return machine
    rank = _local_rank()
    speaks = rank is None or (rank == 0 and not cached_results.exists())
    if rank is not None and machine.gpus and not machine.faults and ":" not in device:
        device = f"cuda:{rank % len(machine.gpus)}"  # each rank answers for its own card
    findings = run_checks(machine, device)
    if speaks:
        _say([finding for finding in _worth_saying(findings, machine) if finding.level != "error"])
    if failures := errors(findings):
        raise MachineError(failures[0].cause, f"{failures[0].fix} To train on the CPU anyway, pass --device cpu.")
    return machine


def warn_about_machine() -> None:
    """For a shell or any other command, which may be just what the user needs to mend the machine."""
    if not _is_turned_off():
        machine = probe()
        findings = _worth_saying(run_checks(machine), machine)
        _say([replace(finding, level="warning") if finding.level == "error" else finding for finding in findings])


def warn_about_shared_memory(machine: Machine) -> None:
    """For a script, whose DataLoader needs it with no GPU too."""
    if not _is_turned_off() and (finding := check_shared_memory(machine)).level != "ok":
        _say([finding])


def _narrow_to(card: Gpu, machine: Machine) -> Machine:
    """By UUID, since CUDA may or may not give a broken card a number."""
    os.environ["CUDA_VISIBLE_DEVICES"] = card.uuid
    return replace(machine, gpus=(card,), faults=(), cuda_visible_devices=card.uuid, narrowed=True)


def _worth_saying(findings: list[Finding], machine: Machine) -> list[Finding]:
    if not machine.gpus:
        # Advice on how to feed a GPU would only bury the news that there is none.
        return errors(findings) or [finding for finding in findings if finding.check == gpu_presence.CHECK]
    return [finding for finding in findings if finding.level != "ok"]


def _say(findings: list[Finding]) -> None:
    for finding in findings:
        if not cached_results.was_said(finding):
            print(finding, file=sys.stderr, flush=True)
            cached_results.record_said(finding)


def _is_turned_off() -> bool:
    return os.environ.get("KILN_SKIP_CHECK", "").lower() not in {"", "0", "false", "no", "off"}


def _local_rank() -> int | None:
    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdecimal() else None
