"""Finds the processes that use the GPUs, and stops one on request."""

import os
import re
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from kiln.errors import InputError, KilnError

PROC = Path("/proc")
_GPU_FILE = r"/dev/nvidia\d+"
_HOST_NAMESPACE = 0xEFFFFFFC
"""The kernel's fixed number for the first PID namespace."""
_SECONDS_TO_END = 10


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
