"""The processes that hold the cards, and the end of one that the user names."""

import os
import re
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from kiln.errors import InputError, KilnError

PROC = Path("/proc")
_CARD_FILE = r"/dev/nvidia\d+"
_HOST_NAMESPACE = 0xEFFFFFFC
"""The kernel's fixed number for the first PID namespace."""
_SECONDS_TO_END = 10


def shares_numbers_with_driver() -> bool:
    """The driver gives the host's process ids, which in a container name other processes."""
    with suppress(OSError):
        return (PROC / "self/ns/pid").stat().st_ino == _HOST_NAMESPACE
    return False


def processes_on_gpus(card_file: str = _CARD_FILE) -> list[int]:
    found = []
    for process in PROC.glob("[0-9]*"):
        with suppress(OSError):  # another user's, or gone
            if any(re.fullmatch(card_file, os.path.realpath(link)) for link in (process / "fd").iterdir()):
                found.append(int(process.name))
    return sorted(found)


def program_of(pid: int) -> str | None:
    """Its first words alone, since later ones may be secrets."""
    with suppress(OSError):
        program, *arguments = os.fsdecode((PROC / str(pid) / "cmdline").read_bytes()).split("\0")
        words = [*arguments[:2]] if arguments[:1] == ["-m"] else [word for word in arguments[:1] if word[:1] != "-"]
        return " ".join(Path(word).name for word in (program, *words)).strip()[:60] or None
    return None


def require_holders(pids: list[int], holders: Collection[int]) -> None:
    for pid in pids:
        if pid not in holders or pid == os.getpid():
            fix = "give a number that `kiln gpus` shows with its program; end any other from the host."
            raise InputError(f"process {pid} is not one here that holds a card.", fix)


def end_process(pid: int) -> str:
    """First it may save. Returns the signal that it took."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            return signal.SIGTERM.name
        except PermissionError:
            raise InputError(f"process {pid} is another user's.", "ask its owner, or root, to end it.") from None
        deadline = time.monotonic() + _SECONDS_TO_END
        while time.monotonic() < deadline:
            if _has_ended(pid):
                return number.name
            time.sleep(0.1)
    raise KilnError(f"process {pid} outlived SIGKILL, so it is stuck in the driver.", "restart the machine.")


def _has_ended(pid: int) -> bool:
    with suppress(OSError):
        return (PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    return True
