"""Runs a benchmark's command in a subprocess, and measures its time and peak memory."""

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
class Result:
    began: float
    """Unix time, like the timestamps of events."""
    seconds: float
    peak_bytes: int
    """Peak RSS of its largest process."""
    output: str


def cold_caches(folder: Path) -> dict[str, str]:
    """Variables that keep a run from using what an earlier one compiled."""
    return {name: tempfile.mkdtemp(dir=folder) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}


def run(command: Sequence[object], *, cwd: Path, status: int = 0, timeout: float = 86400, **variables: str) -> Result:
    """Imports torchkiln from the checkout, so only the dependencies must be installed. Raises on another `status`."""
    path = os.pathsep.join([str(CHECKOUT), str(CHECKOUT / "runtime")])
    offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    environ = os.environ | {"PYTHONPATH": path, "KILN_CACHE": str(cwd / "cache")} | offline | variables
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.time()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environ, stdout=output, stderr=errors)
        timer = threading.Timer(timeout, process.kill)
        timer.start()
        try:
            _, wait_status, usage = os.wait4(process.pid, 0)
        finally:
            timer.cancel()
        seconds, process.returncode = time.time() - began, os.waitstatus_to_exitcode(wait_status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != status:
            raise ChildProcessError(f"the command exited with {process.returncode}:\n{errors.read()[-3000:]}")
        return Result(began, seconds, usage.ru_maxrss * 1024, output.read())
