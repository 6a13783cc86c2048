"""Does each GPU compute the same result as the CPU? The pass itself is in `trials/forward_backward.py`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kiln.system.checks.cuda_failures import explain_cuda_failure
from kiln.system.checks.finding import Finding
from kiln.system.machine import Machine, isolation
from kiln.system.machine.allocator import ALLOCATOR_VARIABLES, EXPANDABLE_SEGMENTS
from kiln.system.manifest import Build

CHECK = "forward-backward"
# TF32 convolutions keep 10 mantissa bits, so a healthy GPU may be off by 1e-3.
TOLERANCE = 1e-2
# Importing torch from a cold network disk can take a minute.
IMPORT_SECONDS = 120
SECONDS_FOR_EACH_DEVICE = 15
LOWEST_DRIVER = {"10": "440.33", "11": "450.80.02", "12": "525.60.13", "13": "580"}


@dataclass(frozen=True)
class Outcome:
    difference: float | None = None
    """The largest relative difference from the CPU's result."""
    error: str = ""
    has_expandable_segments: bool = False


def run_pass(devices: list[str]) -> tuple[Build | None, list[Outcome]]:
    """What the installed torch was built for, if that is CUDA, and each device's outcome."""
    try:
        # Try the allocator that `train` wants first. A pass saves a separate trial, and so another import of torch.
        if "cpu" not in devices and not any(map(os.environ.get, ALLOCATOR_VARIABLES)):
            build, outcomes = _run(devices, dict.fromkeys(ALLOCATOR_VARIABLES, EXPANDABLE_SEGMENTS))
            if all(outcome.difference is not None and outcome.difference <= TOLERANCE for outcome in outcomes):
                return build, [replace(outcome, has_expandable_segments=True) for outcome in outcomes]
        return _run(devices, {})
    except isolation.ChildHung as error:
        return None, [Outcome(error=str(error))] * len(devices)


def _run(devices: list[str], variables: Mapping[str, str]) -> tuple[Build | None, list[Outcome]]:
    seconds = IMPORT_SECONDS + SECONDS_FOR_EACH_DEVICE * len(devices)
    try:
        reply = isolation.call(
            "kiln.system.checks.trials.forward_backward:run", devices, seconds=seconds, variables=variables
        )
    except isolation.ChildHung:
        raise
    except isolation.ChildFailed as error:
        return None, [Outcome(error=str(error))] * len(devices)
    return _build(reply), [Outcome(**outcome) for outcome in reply["outcomes"]]


def check_pass(label: str, outcome: Outcome, machine: Machine) -> Finding:
    if outcome.difference is None:
        cause, fix = explain_cuda_failure(outcome.error, machine)
        return Finding(CHECK, "error", f"a forward and backward pass failed on {label}: {cause}.", fix)
    if outcome.difference <= TOLERANCE:
        cause = f"a forward and backward pass on {label} is within {outcome.difference:.0e} of the CPU's in float64."
        return Finding(CHECK, "ok", cause)
    cause = f"{label} computes wrong numbers: a forward and backward pass is off by {outcome.difference:.2g}."
    return Finding(CHECK, "error", cause, "do not train on it: use another GPU, and report this one to its owner.")


def _build(reply: Mapping[str, Any]) -> Build | None:
    if not reply["cuda"] or not reply["architectures"]:
        return None
    return Build(
        torch=reply["torch"],
        cuda=reply["cuda"],
        architectures=tuple(tuple(architecture) for architecture in reply["architectures"]),
        min_driver=LOWEST_DRIVER.get(reply["cuda"].partition(".")[0], "0"),
    )
