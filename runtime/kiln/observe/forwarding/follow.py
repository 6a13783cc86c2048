"""The forwarder's side: follows the event file until the run's process is gone."""

import json
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from kiln.observe.event_log import Record, Tail, parsed
from kiln.run_files import SENT
from kiln.signals import ignore_stop_signals
from kiln.utils.locks import lock_file

_POLL_SECONDS = 1.0
_SECONDS_AS_AN_ORPHAN = 120
_NICENESS = 10


class Outlet(Protocol):
    first_step: int
    """The first step of earlier attempts that it has not received."""

    def send(self, record: Record) -> None: ...

    def flush(self) -> None: ...

    def finish(self) -> None: ...


def say(**message: object) -> None:
    with suppress(OSError):  # the run is gone
        os.write(1, f"\n{json.dumps(message)}\n".encode())


def follow(name: str, events: Path, offset: int, home: Path, open_outlet: Callable[[int], Outlet]) -> None:
    """This attempt's events begin at `offset`. `open_outlet` is given the last step that was ever sent."""
    os.nice(_NICENESS)
    ignore_stop_signals()
    orphan = _ParentWatch(events)
    try:
        home.mkdir(exist_ok=True)
        with (home / SENT).open("a+") as mark:
            with suppress(OSError):
                lock_file(mark, wait=True)  # a killed attempt's forwarder may still be running
            mark.seek(0)
            sent = int(mark.read() or 0)
            outlet = open_outlet(sent)
            for records in _rounds(Tail(events), offset, outlet.first_step, orphan):
                for record in records:
                    outlet.send(record)
                    sent = record["step"] if record["event"] == "step" else sent
                outlet.flush()
                mark.truncate(0)
                print(sent, end="", file=mark, flush=True)
            outlet.finish()
    except Exception as error:
        fix = "training continues; run the same command again to send what is missing."
        say(cause=f"{name} failed, and is off for the rest of the run: {type(error).__name__}: {error}", fix=fix)


class _ParentWatch:
    def __init__(self, events: Path) -> None:
        self.began, self.events_bytes = threading.Event(), math.inf
        self._events = events
        threading.Thread(target=self._wait, daemon=True).start()

    def _wait(self) -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        with suppress(OSError):
            self.events_bytes = self._events.stat().st_size  # later events belong to the next attempt
        signal.alarm(_SECONDS_AS_AN_ORPHAN)
        self.began.set()


def _rounds(tail: Tail, offset: int, first_step: int, orphan: _ParentWatch) -> Iterator[Iterator[Record]]:
    earlier = parsed(tail.lines(offset))
    yield (each for each in earlier if each["event"] in ("step", "validation") and each["step"] >= first_step)
    while not orphan.began.wait(_POLL_SECONDS):
        yield parsed(tail.lines(orphan.events_bytes))
    yield parsed(tail.lines(orphan.events_bytes))


def scalars_of(record: Record) -> dict[str, float]:
    """An event's values, keyed by the tags that TensorBoard and W&B show."""
    match record["event"]:
        case "step":
            found = {f"train/{name}": record[name] for name in ("loss", "lr", "data_wait_seconds")}
        case "validation":
            found = {f"val/{name}": value for name, value in record["metrics"].items()}
        case "resources":
            found = {f"system/{name}": record[name] for name in ("memory_bytes", "allocated_bytes", "reserved_bytes")}
            for gpu in record["cards"]:
                found |= {f"system/gpu{gpu['index']}_{name}": gpu[name] for name in ("utilization", "power_watts")}
        case _:
            return {}
    return {name: value for name, value in found.items() if value is not None}
