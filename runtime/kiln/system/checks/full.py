"""The slower checks of `kiln check --full`: on the GPUs, or on the CPU if there are none."""

import math
import os

from kiln.system.checks import gpu_compute
from kiln.system.checks.cuda_failures import gist
from kiln.system.checks.finding import Finding
from kiln.system.checks.nccl import explain_nccl_failure, nccl_variables
from kiln.system.checks.shared_memory import MORE_SHARED_MEMORY
from kiln.system.environment import wants_hub_kernels
from kiln.system.machine import Machine, isolation

TRIAL_SECONDS = 300
LOWEST_TRITON_CAPABILITY = (8, 0)


def check_fully(machine: Machine) -> list[Finding]:
    findings = []
    if not machine.gpus:  # on GPUs the start check has run this pass already
        _, (outcome,) = gpu_compute.run_pass(["cpu"])
        findings.append(gpu_compute.check_pass("the CPU", outcome, machine))
    return [
        *findings,
        check_compile(machine),
        check_loader(machine),
        check_transformers(machine),
        check_collective(machine),
    ]


def check_compile(machine: Machine) -> Finding:
    """Never an error, since `train` falls back to eager mode."""
    if machine.gpus and machine.gpus[0].capability < LOWEST_TRITON_CAPABILITY:
        return Finding(
            "compile", "info", f"Triton does not support the {machine.gpus[0].name}, so nothing is compiled."
        )
    if not machine.has_compiler:
        cause = "torch.compile needs a C++ compiler and Python's headers, and this machine is missing at least one."
        return Finding("compile", "warning", cause, "install g++ and the headers, or train with --compile off.")
    device = _devices(machine)[0]
    try:
        difference = isolation.call("kiln.system.checks.trials.compiled:run", device, seconds=TRIAL_SECONDS)
    except isolation.ChildFailed as error:
        return Finding(
            "compile",
            "warning",
            f"torch.compile failed on {device}: {gist(str(error))}.",
            "train with --compile off, or check that the compiler works and that TORCHINDUCTOR_CACHE_DIR "
            "and TRITON_CACHE_DIR are writable and not mounted noexec.",
        )
    if difference is None:
        return Finding("compile", "info", "this version of torch has no torch.compile.")
    if difference <= gpu_compute.TOLERANCE:
        return Finding("compile", "ok", f"a compiled pass on {device} is within {difference:.0e} of the eager one.")
    cause = f"a compiled pass on {device} differs from the eager one by {difference:.2g}."
    return Finding("compile", "warning", cause, "train with --compile off.")


def check_loader(machine: Machine) -> Finding:
    device = _devices(machine)[0]
    try:
        workers = isolation.call("kiln.system.checks.trials.loader:run", device, seconds=TRIAL_SECONDS)
    except isolation.ChildFailed as error:
        return Finding("loader", "error", f"DataLoader workers failed: {gist(str(error))}.", MORE_SHARED_MEMORY)
    return Finding("loader", "ok", f"{workers} DataLoader workers delivered every sample to {device}.")


def check_transformers(machine: Machine) -> Finding:
    device, what = _devices(machine)[0], "loading a Transformers model, train() and eval()"
    try:
        found = isolation.call("kiln.system.checks.trials.transformers_model:run", device, seconds=TRIAL_SECONDS)
    except isolation.ChildFailed as error:
        fix = "unset USE_HUB_KERNELS." if wants_hub_kernels() else "use the versions that the image was built with."
        return Finding("transformers", "error", f"{what} failed on {device}: {gist(str(error))}.", fix)
    if found is None:
        return Finding("transformers", "info", "Transformers is not installed.")
    if "hosts" in found:
        cause = f"{what} on {device} tried to reach {found['hosts'][0]}, and may run code that no lock covers."
        return Finding("transformers", "warning" if wants_hub_kernels() else "error", cause, "set USE_HUB_KERNELS=0.")
    if not math.isfinite(found["loss"]):
        return Finding("transformers", "error", f"{what} gave a loss of NaN on {device}.", "use another machine.")
    return Finding("transformers", "ok", f"{what} ran on {device}, with version {found['version']} and no network.")


def check_collective(machine: Machine) -> Finding:
    devices, variables = _devices(machine), nccl_variables(machine, os.environ)
    try:
        trial = "kiln.system.checks.trials.collective:run"
        backend = isolation.call(trial, devices, seconds=TRIAL_SECONDS, variables=variables)
    except isolation.ChildFailed as error:
        cause, fix = explain_nccl_failure(str(error))
        if not machine.gpus:
            fix = "check that the loopback interface is up, and that GLOO_SOCKET_IFNAME names a real one."
        return Finding("collective", "error", f"an all-reduce failed: {cause}.", fix)
    return Finding("collective", "ok", f"an all-reduce over {backend} gave the right sum on {', '.join(devices)}.")


def _devices(machine: Machine) -> list[str]:
    """One for each rank."""
    return [f"cuda:{index}" for index in range(len(machine.gpus))] or ["cpu", "cpu"]
