"""Runs the checks of the machine in order."""

from kiln.system.checks.cpu_quota import check_cpu_quota
from kiln.system.checks.finding import Finding, errors
from kiln.system.checks.gpu_in_use import check_occupancy
from kiln.system.checks.gpu_presence import check_presence
from kiln.system.checks.shared_memory import check_shared_memory
from kiln.system.checks.system_cuda import check_system_cuda
from kiln.system.machine import Machine


def run_checks(machine: Machine, device: str = "auto", *, again: bool = False) -> list[Finding]:
    """`device` is "auto" or "cuda" for every visible GPU, or "cuda:N" for one."""
    findings = check_presence(machine, device)
    if machine.gpus and not errors(findings):
        # Imported here, so that a container with no GPU starts quickly.
        from kiln.system.checks.gpus import check_gpus

        _, _, number = device.partition(":")
        indexes = [int(number)] if number else range(len(machine.gpus))
        findings += [check_occupancy(index, machine.gpus[index]) for index in indexes]
        findings += [check_system_cuda(machine), *check_gpus(machine, indexes, again=again)]
    return [*findings, check_shared_memory(machine), check_cpu_quota(machine)]
