"""Runs the checks of the machine in order."""

from kiln.checks.cpu_quota import check_cpu_quota
from kiln.checks.finding import Finding, errors
from kiln.checks.occupancy import check_occupancy
from kiln.checks.presence import check_presence
from kiln.checks.shared_memory import check_shared_memory
from kiln.checks.system_cuda import check_system_cuda
from kiln.machine import Machine


def survey(machine: Machine, device: str = "auto", *, again: bool = False) -> list[Finding]:
    """`device` is "auto" or "cuda" for every visible card, or "cuda:N" for one."""
    findings = check_presence(machine, device)
    if machine.gpus and not errors(findings):
        # Imported here to keep the start of a container with no GPU short.
        from kiln.checks.cards import check_cards

        _, _, number = device.partition(":")
        indexes = [int(number)] if number else range(len(machine.gpus))
        findings += [check_occupancy(index, machine.gpus[index]) for index in indexes]
        findings += [check_system_cuda(machine), *check_cards(machine, indexes, again=again)]
    return [*findings, check_shared_memory(machine), check_cpu_quota(machine)]
