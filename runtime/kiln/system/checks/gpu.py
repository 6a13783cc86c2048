"""Is there a GPU, does this build of torch fit it, and does it compute what the CPU does?

What has passed or was printed is kept in a variable, which needs no writable disk, reaches every child and rank,
and is gone when the container restarts. Only passes are cached: a failure may have been fixed since.
"""

import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

from kiln.errors import Finding, InputError, MachineError, errors, size
from kiln.system import isolation
from kiln.system.checks.failures import GIVE_A_GPU, explain_cuda_failure, explain_fault, gist
from kiln.system.environment import Build, Manifest, Version, load_manifest, parse_version
from kiln.system.machine import (
    ALLOCATOR_VARIABLES,
    EXPANDABLE_SEGMENTS,
    FaultKind,
    Gpu,
    Machine,
    hides_all_gpus,
    read_gpus_through_torch,
)

VARIABLE = "KILN_CHECKED"

PRESENCE = "gpu"
# The only faults to expect on a machine with no NVIDIA software.
NOTHING_INSTALLED = {FaultKind.NO_LIBRARY, FaultKind.NO_BINDING}

_FIT = "fit"

_FORWARD_BACKWARD = "forward-backward"
# TF32 convolutions keep 10 mantissa bits, so a healthy GPU may be off by 1e-3.
TOLERANCE = 1e-2
# Importing torch from a cold network disk can take a minute.
IMPORT_SECONDS = 120
SECONDS_FOR_EACH_DEVICE = 15
LOWEST_DRIVER = {"10": "440.33", "11": "450.80.02", "12": "525.60.13", "13": "580"}


def has_checked_before() -> bool:
    return bool(os.environ.get(VARIABLE))


def has_passed(machine: Machine, index: int) -> bool:
    return _pass_key(machine, index) in _keys()


def record_pass(machine: Machine, index: int) -> None:
    _add(_pass_key(machine, index))


def takes_expandable_segments(machine: Machine, index: int) -> bool:
    return _digest(_pass_key(machine, index), EXPANDABLE_SEGMENTS) in _keys()


def record_expandable_segments(machine: Machine, index: int) -> None:
    _add(_digest(_pass_key(machine, index), EXPANDABLE_SEGMENTS))


def was_printed(finding: Finding) -> bool:
    return _finding_key(finding) in _keys()


def record_printed(finding: Finding) -> None:
    _add(_finding_key(finding))


def _pass_key(machine: Machine, index: int) -> str:
    # sbatch carries variables to other machines, and a shell can switch to another Python or other libraries.
    return _digest(machine.gpus[index].uuid, machine.driver, sys.prefix, os.environ.get("LD_LIBRARY_PATH"))


def _finding_key(finding: Finding) -> str:
    # Free memory changes every second, which must not make a finding new.
    return _digest(os.uname().nodename, finding.check, re.sub(r"[0-9.]+ [MG]B", "", finding.cause))


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def _keys() -> list[str]:
    return os.environ.get(VARIABLE, "").split()


def _add(key: str) -> None:
    os.environ[VARIABLE] = " ".join(dict.fromkeys([*_keys(), key]))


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
        return [
            Finding(PRESENCE, "error", f"--device is {device}, but there is no such GPU.", f"use one of: {choices}.")
        ]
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
        return Finding(
            PRESENCE, "error", f"--device is {device}, but {setting} hides every GPU.", "unset that variable."
        )
    return Finding(PRESENCE, "info", f"no GPU is visible ({setting}); using the CPU.")


def _absent(machine: Machine, signs: list[str]) -> Finding:
    if machine.gpu_count:
        return Finding(
            PRESENCE,
            "error",
            f"CUDA_VISIBLE_DEVICES={machine.cuda_visible_devices!r} selects no GPU ({machine.gpu_count} installed).",
            "unset it, or list each GPU once, by its UUID or its index in `nvidia-smi -L`. "
            "In a container the indexes start at 0.",
        )
    if signs:
        return Finding(PRESENCE, "error", f"{signs[0]}, but the driver shows no GPU.", GIVE_A_GPU)
    if machine.host_has_driver:
        # Not an error: a cluster also schedules CPU jobs on GPU nodes.
        cause = "no GPU was given to this container, though its host has NVIDIA's driver; using the CPU."
        return Finding(PRESENCE, "warning", cause, GIVE_A_GPU)
    return Finding(PRESENCE, "info", "no GPU found; using the CPU.")


def _inventory(machine: Machine) -> Finding:
    listed = "; ".join(
        f"cuda:{index} {gpu.name}, {size(gpu.free_bytes)} of {size(gpu.total_bytes)} free"
        for index, gpu in enumerate(machine.gpus)
    )
    return Finding(PRESENCE, "info", f"{listed}; driver {machine.driver}.")


def check_compatibility(build: Build, gpus: Sequence[Gpu], driver: str | None, cells: Sequence[Build] = ()) -> Finding:
    """`driver` is None when its version sets no limit. `cells` are the images to choose another from, best first."""
    subject = "this image" if build.image else f"torch {build.torch}"
    unsupported = [gpu for gpu in gpus if not _has_kernels(build, gpu)]
    if not unsupported and _accepts_driver(build, driver):
        return Finding(_FIT, "ok", f"{subject} (CUDA {build.cuda}) is compatible with the GPUs and the driver.")
    if unsupported:
        gpu = unsupported[0]
        known = ", ".join(_dotted(architecture) for architecture in build.architectures)
        reason = f"the GPU has compute capability {_dotted(gpu.capability)}, and torch was built for {known}"
    else:
        gpu = gpus[0]
        reason = f"CUDA {build.cuda} needs driver {build.min_driver} or later, and this machine has {driver}"
    fix = _fix(gpus, driver, cells, driver_would_do=not unsupported)
    return Finding(_FIT, "error", f"{subject} cannot use the {gpu.name}: {reason}.", fix)


def _fix(gpus: Sequence[Gpu], driver: str | None, cells: Sequence[Build], *, driver_would_do: bool) -> str:
    for_these_gpus = [cell for cell in cells if all(_has_kernels(cell, gpu) for gpu in gpus)]
    working = next((cell for cell in for_these_gpus if _accepts_driver(cell, driver)), None)
    if working:
        return f"use {working.image}, or upgrade the driver." if driver_would_do else f"use {working.image}."
    if driver_would_do:
        return "upgrade the driver, or use a torch built for an older CUDA."
    if for_these_gpus:
        return f"upgrade the driver to {for_these_gpus[0].min_driver} or later, and use {for_these_gpus[0].image}."
    if len({gpu.capability for gpu in gpus}) > 1:
        return "select GPUs of one architecture with CUDA_VISIBLE_DEVICES, or use a torch built for all of them."
    return f"use a torch built for compute capability {_dotted(gpus[0].capability)}."


def _has_kernels(build: Build, gpu: Gpu) -> bool:
    """A binary runs on a GPU of the same major version and an equal or higher minor."""
    return any(built[0] == gpu.capability[0] and built <= gpu.capability for built in build.architectures)


def _accepts_driver(build: Build, driver: str | None) -> bool:
    try:
        return driver is None or parse_version(driver) >= parse_version(build.min_driver)
    except ValueError:
        return True  # an unknown format proves nothing; the forward and backward pass will decide


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


@dataclass(frozen=True)
class PassResult:
    difference: float | None = None
    """The largest relative difference from the CPU's result."""
    error: str = ""
    has_expandable_segments: bool = False


def run_pass(devices: list[str]) -> tuple[Build | None, list[PassResult]]:
    """What the installed torch was built for, if that is CUDA, and each device's outcome."""
    try:
        # Try the allocator that `train` wants first. A pass saves a separate trial, and so another import of torch.
        if "cpu" not in devices and not any(map(os.environ.get, ALLOCATOR_VARIABLES)):
            build, outcomes = _run(devices, dict.fromkeys(ALLOCATOR_VARIABLES, EXPANDABLE_SEGMENTS))
            if all(outcome.difference is not None and outcome.difference <= TOLERANCE for outcome in outcomes):
                return build, [replace(outcome, has_expandable_segments=True) for outcome in outcomes]
        return _run(devices, {})
    except isolation.ChildHung as error:
        return None, [PassResult(error=str(error))] * len(devices)


def _run(devices: list[str], variables: Mapping[str, str]) -> tuple[Build | None, list[PassResult]]:
    seconds = IMPORT_SECONDS + SECONDS_FOR_EACH_DEVICE * len(devices)
    try:
        reply = isolation.call(
            "kiln.system.checks.trials:forward_backward", devices, seconds=seconds, variables=variables
        )
    except isolation.ChildHung:
        raise
    except isolation.ChildFailed as error:
        return None, [PassResult(error=str(error))] * len(devices)
    return _build(reply), [PassResult(**outcome) for outcome in reply["outcomes"]]


def check_pass(label: str, outcome: PassResult, machine: Machine) -> Finding:
    if outcome.difference is None:
        cause, fix = explain_cuda_failure(outcome.error, machine)
        return Finding(_FORWARD_BACKWARD, "error", f"a forward and backward pass failed on {label}: {cause}.", fix)
    if outcome.difference <= TOLERANCE:
        cause = f"a forward and backward pass on {label} is within {outcome.difference:.0e} of the CPU's in float64."
        return Finding(_FORWARD_BACKWARD, "ok", cause)
    cause = f"{label} computes wrong numbers: a forward and backward pass is off by {outcome.difference:.2g}."
    return Finding(
        _FORWARD_BACKWARD, "error", cause, "do not train on it: use another GPU, and report this one to its owner."
    )


def _build(reply: Mapping[str, Any]) -> Build | None:
    if not reply["cuda"] or not reply["architectures"]:
        return None
    return Build(
        torch=reply["torch"],
        cuda=reply["cuda"],
        architectures=tuple(tuple(architecture) for architecture in reply["architectures"]),
        min_driver=LOWEST_DRIVER.get(reply["cuda"].partition(".")[0], "0"),
    )


def check_gpus(machine: Machine, indexes: Sequence[int], *, again: bool = False) -> list[Finding]:
    """GPUs that passed earlier in this container are skipped, unless `again`."""
    findings = []
    try:
        manifest = load_manifest()
    except InputError as error:
        manifest = None
        findings.append(Finding("manifest", "warning", error.cause, error.fix))

    def fit(build: Build) -> Finding:
        driver = None if machine.has_compat_driver else machine.driver
        return check_compatibility(
            build, [machine.gpus[i] for i in indexes], driver, manifest.cells if manifest else ()
        )

    if manifest and _describes_installed_torch(manifest):
        findings.append(fit(manifest.build))
    untried = [index for index in indexes if again or not has_passed(machine, index)]
    if errors(findings) or not untried:
        return findings

    build, outcomes = run_pass([f"cuda:{index}" for index in untried])
    passes = []
    for index, outcome in zip(untried, outcomes, strict=True):
        passes.append(check_pass(f"cuda:{index} ({machine.gpus[index].name})", outcome, machine))
        if passes[-1].level == "ok":
            record_pass(machine, index)
        if outcome.has_expandable_segments:
            record_expandable_segments(machine, index)
    # An incompatibility explains a failure better than CUDA's error. A pass that works overrules it: PTX may run.
    if errors(passes) and build and (incompatible := fit(build)).level == "error":
        return [*findings, incompatible]
    return [*findings, *passes]


def _describes_installed_torch(manifest: Manifest) -> bool:
    """Someone may have installed another torch over the image's."""
    try:
        version, _, variant = metadata.version("torch").partition("+")
    except metadata.PackageNotFoundError:
        return True
    own_variant = "cu" + manifest.build.cuda.replace(".", "")
    return version == manifest.build.torch.partition("+")[0] and variant in {"", own_variant}


def try_allocation(device: str, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    import torch  # after the update, since torch reads some options at import

    torch.ones(2**20, device=device).sum().item()


def allocation_failure(device: str, variables: Mapping[str, str]) -> str | None:
    """Runs in a child process, since torch reads the options once per process and can abort on bad ones."""
    seconds = IMPORT_SECONDS + SECONDS_FOR_EACH_DEVICE
    try:
        isolation.call("kiln.system.checks.gpu:try_allocation", device, dict(variables), seconds=seconds)
    except isolation.ChildFailed as error:
        return gist(str(error))
    return None


def find_gpus(machine: Machine, device: str) -> tuple[Machine, list[Finding]]:
    """The machine to train on, and the warnings that go with it."""
    fault = check_presence(machine, device)[0]
    if fault.level == "info":
        return machine, []
    try:
        gpus, reason = read_gpus_through_torch(), "its device count is 0"
    except isolation.ChildFailed as error:
        gpus, reason = (), gist(str(error))
    if device != "auto" and int(device.partition(":")[2] or 0) >= len(gpus):
        raise MachineError(
            f"{fault.cause} torch cannot open {device} either" + ("." if gpus else f": {reason}."), fault.fix
        )
    outcome = "Using the GPUs that torch finds." if gpus else f"Using the CPU, as torch cannot open a GPU: {reason}."
    return replace(machine, gpus=gpus), [Finding(PRESENCE, "warning", f"{fault.cause} {outcome}", fault.fix)]
