"""The slower checks of `kiln check --full`, and its table of fast paths.

The measurements are made by `kiln.trainer.fast_paths`.
"""

import math
import os
import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from kiln.errors import Finding
from kiln.system import isolation
from kiln.system.checks.failures import MORE_SHARED_MEMORY, explain_nccl_failure, gist, nccl_variables
from kiln.system.checks.gpu import TOLERANCE, check_pass, run_pass
from kiln.system.environment import wants_hub_kernels
from kiln.system.machine import Machine

TRIAL_SECONDS = 300
LOWEST_TRITON_CAPABILITY = (8, 0)

_TUNED = ["precision", "tf32", "cudnn_autotune", "channels_last", "fused_optimizer", "data_on_device"]
# A row tests its last setting. CUDA graphs come last, since their failure can break the rows after them.
_PATHS = {name.replace("_", "-"): [name] for name in (*_TUNED, "compile")} | {
    "cuda-graphs": [*_TUNED, "cuda_graphs"],
    "cuda-graphs with compile": [*_TUNED, "compile", "cuda_graphs"],
}
_HEAD = ("Fast path", "Result", "Loss differs by", "Weights differ by", "Speed", "Detail")


def check_fully(machine: Machine) -> list[Finding]:
    findings = []
    if not machine.gpus:  # on GPUs the start check has run this pass already
        _, (outcome,) = run_pass(["cpu"])
        findings.append(check_pass("the CPU", outcome, machine))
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
        difference = isolation.call("kiln.system.checks.trials:compiled_step", device, seconds=TRIAL_SECONDS)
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
    if difference <= TOLERANCE:
        return Finding("compile", "ok", f"a compiled pass on {device} is within {difference:.0e} of the eager one.")
    cause = f"a compiled pass on {device} differs from the eager one by {difference:.2g}."
    return Finding("compile", "warning", cause, "train with --compile off.")


def check_loader(machine: Machine) -> Finding:
    device = _devices(machine)[0]
    try:
        workers = isolation.call("kiln.system.checks.trials:load_batches", device, seconds=TRIAL_SECONDS)
    except isolation.ChildFailed as error:
        return Finding("loader", "error", f"DataLoader workers failed: {gist(str(error))}.", MORE_SHARED_MEMORY)
    return Finding("loader", "ok", f"{workers} DataLoader workers delivered every sample to {device}.")


def check_transformers(machine: Machine) -> Finding:
    device, what = _devices(machine)[0], "loading a Transformers model, train() and eval()"
    try:
        found = isolation.call("kiln.system.checks.trials:transformers_model", device, seconds=TRIAL_SECONDS)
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
        trial = "kiln.system.checks.trials:all_reduce"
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


@dataclass(frozen=True, kw_only=True)
class FastPath:
    path: str
    result: str
    """ok, differs, failed or not used."""
    loss_difference: float | None = None
    weights_difference: float | None = None
    speed: float | None = None
    detail: str = ""


def try_fast_paths(machine: Machine) -> tuple[str, list[FastPath]]:
    """Returns a line that describes the software and hardware, and the table's rows."""
    paths = {name: switches for name, switches in _PATHS.items() if machine.gpus or "with" not in name}
    try:
        replies = [_call(paths)]
    except isolation.ChildFailed:  # one of them has crashed or hung
        replies = [_alone(name, switches) for name, switches in paths.items()]
    gpu = machine.gpus[0] if machine.gpus else None
    hardware = (
        "{}, compute capability {}.{}, driver {}".format(gpu.name, *gpu.capability, machine.driver) if gpu else "no GPU"
    )
    versions = next((reply["versions"] for reply in replies if "versions" in reply), "torch did not start")
    setting = f"torchkiln {_version()}, Python {platform.python_version()}, {versions}; {hardware}; {machine.cpu_name}"
    return setting, [FastPath(**row) for reply in replies for row in reply["rows"]]


def findings_of(rows: list[FastPath]) -> list[Finding]:
    """Only warnings, since `train` works without any fast path."""
    findings = []
    for row in rows:
        if row.result in ("differs", "failed"):
            flag = row.path.split()[0]
            fix = f"train with --{flag} {'fp32' if flag == 'precision' else 'off'}, and file a bug with this table."
            findings.append(Finding("fast-paths", "warning", f"{row.path} {row.result}: {row.detail}.", fix))
    return findings


def table_of(setting: str, rows: list[FastPath]) -> str:
    """In Markdown, for a bug report."""
    lines: list[tuple[str, ...]] = [_HEAD, ("---",) * len(_HEAD)]
    for row in rows:
        differences = (
            "" if each is None else f"{each:.1e}" if each else "0"
            for each in (row.loss_difference, row.weights_difference)
        )
        lines.append(
            (row.path, row.result, *differences, f"{row.speed:.2f}×" if row.speed else "", row.detail.replace("|", "/"))
        )
    widths = [max(len(line[column]) for line in lines) for column in range(len(_HEAD) - 1)]
    return "\n".join([setting, "", *(f"| {' | '.join(map(str.ljust, line, [*widths, 0]))} |" for line in lines)])


def _call(paths: dict[str, list[str]]) -> dict[str, Any]:
    return isolation.call("kiln.trainer.fast_paths:run", paths, seconds=TRIAL_SECONDS)


def _alone(name: str, switches: list[str]) -> dict[str, Any]:
    try:
        return _call({name: switches})
    except isolation.ChildFailed as error:
        return {"rows": [{"path": name, "result": "failed", "detail": gist(str(error))}]}


def _version() -> str:
    return next((each.version for each in metadata.distributions(name="torchkiln-runtime")), "from a checkout")
