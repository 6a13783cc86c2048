"""The table of `kiln check --full`: each fast path against the eager step.

The measurements are made by `kiln.trainer.calibration.fast_paths`.
"""

import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from kiln.system.checks.cuda_failures import gist
from kiln.system.checks.finding import Finding
from kiln.system.checks.full import TRIAL_SECONDS
from kiln.system.machine import Machine, isolation

_TUNED = ["precision", "tf32", "cudnn_autotune", "channels_last", "fused_optimizer", "data_on_device"]
# A row tests its last setting. CUDA graphs come last, since their failure can break the rows after them.
_PATHS = {name.replace("_", "-"): [name] for name in (*_TUNED, "compile")} | {
    "cuda-graphs": [*_TUNED, "cuda_graphs"],
    "cuda-graphs with compile": [*_TUNED, "compile", "cuda_graphs"],
}
_HEAD = ("Fast path", "Result", "Loss differs by", "Weights differ by", "Speed", "Detail")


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
    return isolation.call("kiln.trainer.calibration.fast_paths:run", paths, seconds=TRIAL_SECONDS)


def _alone(name: str, switches: list[str]) -> dict[str, Any]:
    try:
        return _call({name: switches})
    except isolation.ChildFailed as error:
        return {"rows": [{"path": name, "result": "failed", "detail": gist(str(error))}]}


def _version() -> str:
    return next((each.version for each in metadata.distributions(name="torchkiln-runtime")), "from a checkout")
