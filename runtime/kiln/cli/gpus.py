"""`kiln gpus`: the GPUs, and the processes that use them."""

import json
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

import typer

from kiln.cli.columns import in_columns
from kiln.errors import InputError, MachineError
from kiln.jobs import gpu_processes
from kiln.system.checks.finding import size
from kiln.system.machine import FaultKind, Gpu
from kiln.system.machine.driver import read_driver
from kiln.system.machine.gpu_monitor import read_gpus

_SECONDS_BETWEEN_REFRESHES = 2
_CLEAR = "\x1b[H\x1b[2J"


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
        gpu_processes.require_holders(kill, [each["pid"] for each in found["processes"] if each["is_here"]])
        for pid in kill:
            print(f"process {pid} was stopped with {gpu_processes.end_process(pid)}", file=sys.stderr)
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
        gpu_processes.shares_numbers_with_driver(),
    )
    holders = gpu_processes.processes_on_gpus() if devices else []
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
    program = gpu_processes.program_of(pid) if is_here else None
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
