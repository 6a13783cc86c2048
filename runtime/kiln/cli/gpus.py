"""`kiln gpus`: the cards, and the processes on them."""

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

_SECONDS_BETWEEN_LOOKS = 2
_CLEAR = "\x1b[H\x1b[2J"


def gpus(
    watch: Annotated[bool, typer.Option("--watch", help="Look again every two seconds.")] = False,
    kill: Annotated[
        list[int] | None, typer.Option(metavar="PID", help="End this process on a card.", show_default=False)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """List the cards and the processes on them."""
    if watch and (kill or as_json):
        raise InputError(f"--watch does not go with {'--kill' if kill else '--json'}.", "drop one of the two.")
    found = _look()
    if kill:
        gpu_processes.require_holders(kill, [each["pid"] for each in found["processes"] if each["is_here"]])
        for pid in kill:
            print(f"process {pid} ended on {gpu_processes.end_process(pid)}", file=sys.stderr)
        found = _look()
    print(json.dumps(found, indent=2) if as_json else _in_words(found), flush=True)
    with suppress(KeyboardInterrupt):
        while watch:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            print(_CLEAR if sys.stdout.isatty() else "\n", _in_words(_look()), sep="", flush=True)


def _look() -> dict[str, Any]:
    driver = read_driver()
    if driver.fault and driver.fault.kind is not FaultKind.NO_LIBRARY:
        raise MachineError(f"the driver gives no cards: {driver.fault.detail}.", "`kiln check` says what to do.")
    cards = read_gpus() if driver.cards else ()
    indexes, same_numbers = {card.uuid: card.index for card in cards}, gpu_processes.shares_numbers_with_driver()
    holders = gpu_processes.processes_on_gpus() if cards else []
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
    return {"driver": driver.version, "cards": list(map(asdict, cards)), "processes": processes, "unusable": broken}


def _process(pid: int, card: int | None, used_bytes: int | None, is_here: bool) -> dict[str, Any]:
    program = gpu_processes.program_of(pid) if is_here else None
    return {"pid": pid, "card": card, "used_bytes": used_bytes, "program": program, "is_here": bool(program)}


def _in_words(found: dict[str, Any]) -> str:
    unusable = [f"card {index} is unusable; `kiln check` says why" for index in found["unusable"]]
    if not found["cards"]:
        return "\n".join(unusable) or "there is no card here; `kiln check` says why"
    cards = [["card", "name", "use", "memory", "temperature", "power"]] + [
        [
            str(card["index"]),
            card["name"],
            _shown(card["utilization"], "{:.0%}"),
            f"{size(card['used_bytes'])} of {size(card['total_bytes'])}" if card["total_bytes"] else "–",
            _shown(card["temperature_celsius"], "{:.0f} °C"),
            _shown(card["power_watts"], "{:.0f} W"),
        ]
        for card in found["cards"]
    ]
    processes = [["process", "card", "memory", "program"]] + [
        [
            str(each["pid"]),
            _shown(each["card"], "{}"),
            size(each["used_bytes"]) if each["used_bytes"] else "–",
            each["program"] or "(the host's number for it)",
        ]
        for each in found["processes"]
    ]
    return "\n".join([in_columns(cards), *unusable, "", in_columns(processes) if processes[1:] else "no process"])


def _shown(value: float | None, form: str) -> str:
    return "–" if value is None else form.format(value)
