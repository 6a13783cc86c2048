"""`kiln check` and `kiln gpus`: the start check with every finding, and the processes that use the GPUs."""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from kiln.cli.runs import in_columns
from kiln.errors import Finding, InputError, KilnError, MachineError, errors, size
from kiln.observe.events import to_json_text
from kiln.system.checks import check_output, run_checks
from kiln.system.checks.full import FastPath, check_fully, findings_of, table_of, try_fast_paths
from kiln.system.environment import runs_folder
from kiln.system.machine import FaultKind, Gpu, probe, read_driver
from kiln.system.usage import read_gpus
from kiln.trainer.session import OLDEST_TORCH, torch_release

PROC = Path("/proc")
_GPU_FILE = r"/dev/nvidia\d+"
_HOST_NAMESPACE = 0xEFFFFFFC
"""The kernel's fixed number for the first PID namespace."""
_SECONDS_TO_END = 10

_SECONDS_BETWEEN_REFRESHES = 2
_CLEAR = "\x1b[H\x1b[2J"


def shares_numbers_with_driver() -> bool:
    """The driver reports host PIDs, which inside a container belong to other processes."""
    with suppress(OSError):
        return (PROC / "self/ns/pid").stat().st_ino == _HOST_NAMESPACE
    return False


def processes_on_gpus(gpu_file: str = _GPU_FILE) -> list[int]:
    found = []
    for process in PROC.glob("[0-9]*"):  # psutil lists only regular files
        with suppress(OSError):  # another user's, or gone
            if any(re.fullmatch(gpu_file, os.path.realpath(link)) for link in (process / "fd").iterdir()):
                found.append(int(process.name))
    return sorted(found)


def program_of(pid: int) -> str | None:
    """The start of the command line only, since later arguments may be secrets."""
    with suppress(psutil.Error, ValueError):
        program, *arguments = psutil.Process(pid).cmdline()
        words = [*arguments[:2]] if arguments[:1] == ["-m"] else [word for word in arguments[:1] if word[:1] != "-"]
        return " ".join(Path(word).name for word in (program, *words)).strip()[:60] or None
    return None


def require_holders(pids: list[int], holders: Collection[int]) -> None:
    for pid in pids:
        if pid not in holders or pid == os.getpid():
            fix = "give a PID that `kiln gpus` lists with its program; stop any other process from the host."
            raise InputError(f"process {pid} is not a GPU process that is visible from here.", fix)


def end_process(pid: int) -> str:
    """SIGTERM first, so that it can save a checkpoint. Returns the name of the signal that stopped it."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            return signal.SIGTERM.name
        except PermissionError:
            raise InputError(f"process {pid} belongs to another user.", "ask its owner, or root, to stop it.") from None
        deadline = time.monotonic() + _SECONDS_TO_END
        while time.monotonic() < deadline:
            if _has_ended(pid):
                return number.name
            time.sleep(0.1)
    raise KilnError(f"process {pid} survived SIGKILL, so it is stuck in the driver.", "restart the machine.")


def _has_ended(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def check(
    full: Annotated[
        bool,
        typer.Option(
            "--full",
            help="Also test torch.compile, data loader workers and an all-reduce, and compare each fast path "
            "with the eager step.",
        ),
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Output folder that must be writable. Default: runs/.", show_default=False),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check that this machine can train: GPUs, driver, shared memory, CPUs and output folder."""
    machine = probe()
    findings = run_checks(machine, again=True)
    environment, paths = "", list[FastPath]()
    if full and not errors(findings):
        findings += check_fully(machine)
        if (torch_release() or ()) >= OLDEST_TORCH:  # only built-in training uses the fast paths
            environment, paths = try_fast_paths(machine)
            findings += findings_of(paths)
    machine_failed = bool(errors(findings))
    findings.append(_check_folder(out))
    ok = not errors(findings)
    if as_json:
        table = {"environment": environment, "fast_paths": list(map(asdict, paths))} if paths else {}
        print(to_json_text({"ok": ok, "findings": [asdict(finding) for finding in findings]} | table, indent=2))
    else:
        print(*findings, *(["", table_of(environment, paths)] if paths else []), sep="\n")
    if not ok:
        raise typer.Exit(MachineError.exit_status if machine_failed else InputError.exit_status)


def _check_folder(out: Path | None) -> Finding:
    finding = check_output(out or runs_folder())
    # The default folder is only a guess at where `train` will be told to write.
    return replace(finding, level="warning") if out is None and finding.level == "error" else finding


def gpus(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every two seconds.")] = False,
    kill: Annotated[
        list[int] | None,
        typer.Option(
            metavar="PID",
            help="Stop this GPU process: SIGTERM, then SIGKILL after 10 s. Repeatable.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the GPUs and processes as JSON.")] = False,
) -> None:
    """List the GPUs with their utilization and memory, and the processes that use them."""
    if watch and (kill or as_json):
        raise InputError(f"--watch cannot be combined with {'--kill' if kill else '--json'}.", "remove one of the two.")
    found = _snapshot()
    if kill:
        require_holders(kill, [each["pid"] for each in found["processes"] if each["is_here"]])
        for pid in kill:
            print(f"process {pid} was stopped with {end_process(pid)}", file=sys.stderr)
        found = _snapshot()
    print(json.dumps(found, indent=2) if as_json else _as_text(found), flush=True)
    with suppress(KeyboardInterrupt):
        while watch:
            time.sleep(_SECONDS_BETWEEN_REFRESHES)
            print(_CLEAR if sys.stdout.isatty() else "\n", _as_text(_snapshot()), sep="", flush=True)


def _snapshot() -> dict[str, Any]:
    driver = read_driver()
    if driver.fault and driver.fault.kind is not FaultKind.NO_LIBRARY:
        raise MachineError(f"the driver cannot list the GPUs: {driver.fault.detail}.", "run `kiln check` for the fix.")
    devices = read_gpus() if driver.cards else ()
    indexes, same_numbers = (
        {device.uuid: device.index for device in devices},
        shares_numbers_with_driver(),
    )
    holders = processes_on_gpus() if devices else []
    processes = [
        _process(
            each.pid, indexes.get(gpu.mig_parent or gpu.uuid), each.used_bytes, same_numbers or each.pid in holders
        )
        for gpu in driver.cards
        if isinstance(gpu, Gpu)
        for each in gpu.processes
    ]
    if not same_numbers:
        listed = {each["pid"] for each in processes}
        processes += [_process(pid, None, None, is_here=True) for pid in holders if pid not in listed]
    broken = [each.card for each in driver.cards if not isinstance(each, Gpu)]
    return {"driver": driver.version, "cards": list(map(asdict, devices)), "processes": processes, "unusable": broken}


def _process(pid: int, device: int | None, used_bytes: int | None, is_here: bool) -> dict[str, Any]:
    program = program_of(pid) if is_here else None
    return {"pid": pid, "card": device, "used_bytes": used_bytes, "program": program, "is_here": bool(program)}


def _as_text(found: dict[str, Any]) -> str:
    unusable = [f"GPU {index} is unusable; run `kiln check` for the reason" for index in found["unusable"]]
    if not found["cards"]:
        return "\n".join(unusable) or "no GPU found; run `kiln check` for the reason"
    devices = [["GPU", "name", "utilization", "memory", "temperature", "power"]] + [
        [
            str(device["index"]),
            device["name"],
            _shown(device["utilization"], "{:.0%}"),
            f"{size(device['used_bytes'])} of {size(device['total_bytes'])}" if device["total_bytes"] else "–",
            _shown(device["temperature_celsius"], "{:.0f} °C"),
            _shown(device["power_watts"], "{:.0f} W"),
        ]
        for device in found["cards"]
    ]
    processes = [["PID", "GPU", "memory", "program"]] + [
        [
            str(each["pid"]),
            _shown(each["card"], "{}"),
            size(each["used_bytes"]) if each["used_bytes"] else "–",
            each["program"] or "(unknown: this is a host PID)",
        ]
        for each in found["processes"]
    ]
    return "\n".join([in_columns(devices), *unusable, "", in_columns(processes) if processes[1:] else "no processes"])


def _shown(value: float | None, form: str) -> str:
    return "–" if value is None else form.format(value)
