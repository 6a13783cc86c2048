"""Tries the plan's allocator options on the GPU before this process commits to them."""

from dataclasses import replace

from kiln.errors import InputError, MachineError
from kiln.plan import Measurements, make_plan
from kiln.settings import Settings
from kiln.system.checks import cached_results
from kiln.system.checks.allocator import allocation_failure
from kiln.system.checks.cuda_failures import explain_cuda_failure
from kiln.system.machine import Machine
from kiln.system.machine.allocator import ALLOCATOR_VARIABLES, EXPANDABLE_SEGMENTS


def with_allocator_tried(machine: Machine, settings: Settings) -> Machine:
    """A failure of the plan's own choice is recorded for the plan; one of the user's is an error."""
    plan = make_plan(machine, settings, Measurements())
    device, options = plan.device.value, plan.allocator.value
    if options == "default":
        return machine
    if options == EXPANDABLE_SEGMENTS and cached_results.takes_expandable_segments(
        machine, int(device.partition(":")[2])
    ):
        return machine
    failure = allocation_failure(device, dict.fromkeys(ALLOCATOR_VARIABLES, options))
    if failure is None:
        return machine
    if not settings.allocator:
        return replace(machine, expandable_segments_failure=failure)
    if regardless := allocation_failure(device, dict.fromkeys(ALLOCATOR_VARIABLES, "")):
        cause, fix = explain_cuda_failure(regardless, machine)
        raise MachineError(f"nothing can be allocated on {device}: {cause}.", fix)
    cause = f"the allocator options {options!r} fail on {device}: {failure}."
    raise InputError(cause, "correct them, or pass --allocator default.")
