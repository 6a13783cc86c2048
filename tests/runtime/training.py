"""Small data, tasks and launchers that the tests of training share, on the CPU and on a GPU."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kiln.observe.events import Stepped
from kiln.signals import Stopped, StopSignal
from kiln.system.machine import Machine
from tests.support import forkserver

RUNTIME = Path(__file__).parents[2] / "runtime"
TRAIN = [sys.executable, "-m", "kiln", "train"]
CPU = Machine(cpus=1, memory_bytes=8 * 2**30, shm_bytes=0)
COLOURS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}


def write_images(folder: Path, each: int = 12, size: tuple[int, int] = (20, 16), seed: int = 0) -> Path:
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = colour + rng.integers(-30, 30, (size[1], size[0], 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def environment(**variables: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [variables.pop("PYTHONPATH", None), str(RUNTIME)]))
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"} | variables


def run_to_end(command: list[str], *, cwd: Path, typed: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
    options = {"cwd": cwd, "env": environment(**variables), "input": typed, "timeout": 500}
    if forkserver.can_fork(command, variables):
        return forkserver.run(command, **options)
    return subprocess.run(command, capture_output=True, text=True, **options)


def run_train(*arguments: object, cwd: Path, **variables: str) -> subprocess.CompletedProcess[str]:
    return run_to_end([*TRAIN, *map(str, arguments)], cwd=cwd, **variables)


def read_json(path: Path) -> dict:
    return json.loads(path.read_text(), parse_constant=_refuse)


def contents(folder: Path) -> dict:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def read_events(out: Path, name: str | None = None) -> list[dict]:
    events = [json.loads(line, parse_constant=_refuse) for line in (out / "events.jsonl").read_text().splitlines()]
    return [event for event in events if name in (None, event["event"])]


def _refuse(constant: str) -> None:
    raise AssertionError(f"{constant} is not JSON")


class Recorder:
    """A sink that keeps every event."""

    def __init__(self) -> None:
        self.events: list = []
        self.closed = False

    def handle(self, event: object) -> None:
        self.events.append(event)

    def close(self) -> None:
        self.closed = True

    def of(self, kind: type) -> list:
        return [event for event in self.events if isinstance(event, kind)]


class SignalAt:
    def __init__(self, step: int) -> None:
        self.step = step

    def handle(self, event: object) -> None:
        if isinstance(event, Stepped) and event.step == self.step:
            signal.raise_signal(signal.SIGTERM)


def stopped_at(step: int, task, settings, machine: Machine = CPU) -> None:
    from kiln.trainer.fit import fit  # it imports torch

    with pytest.raises(Stopped), StopSignal().listening() as stop:
        fit(task, settings, machine, sinks=[SignalAt(step)], stop=stop)
