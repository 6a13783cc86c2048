"""Runs a command of a benchmark, and measures it from outside."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Ran:
    began: float
    """In seconds since the epoch, as events have it."""
    seconds: float
    peak_bytes: int
    """Resident, of its largest process."""
    output: str


def run(command: Sequence[object], *, cwd: Path, status: int = 0, patience: float = 86400, **variables: str) -> Ran:
    """From the checkout, with nothing installed but the dependencies."""
    path = os.pathsep.join([str(CHECKOUT), str(CHECKOUT / "runtime")])
    environ = os.environ | {"PYTHONPATH": path, "KILN_CACHE": str(cwd / "cache"), "HF_HUB_OFFLINE": "1"} | variables
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.time()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environ, stdout=output, stderr=errors)
        timer = threading.Timer(patience, process.kill)
        timer.start()
        try:
            _, ending, usage = os.wait4(process.pid, 0)
        finally:
            timer.cancel()
        seconds, process.returncode = time.time() - began, os.waitstatus_to_exitcode(ending)
        output.seek(0)
        errors.seek(0)
        if process.returncode != status:
            raise ChildProcessError(f"it ended with {process.returncode}:\n{errors.read()[-3000:]}")
        return Ran(began, seconds, usage.ru_maxrss * 1024, output.read())
