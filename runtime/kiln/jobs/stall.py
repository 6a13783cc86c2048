"""Tells a run that hangs from one that is slow."""

import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_BUSY_BYTES = 2**20


class Watch:
    """Until its first batch a run lives by what it reads and writes: it may be copying, indexing or compiling."""

    def __init__(self, pid: int, pulse: Path) -> None:
        self._pid, self._pulse = pid, pulse
        self._beat, self._bytes, self._alive_at = 0, 0, time.monotonic()

    def silence(self) -> float:
        """Seconds since the last sign of life. The pulse's file starts with the time 0."""
        try:
            beat = self._pulse.stat().st_mtime_ns
        except OSError:  # a cleaner has taken it, and a healthy run must not pay for that
            return 0
        moved = self._bytes if beat else _bytes_moved(self._pid)
        if beat != self._beat or abs(moved - self._bytes) > _BUSY_BYTES:
            self._beat, self._bytes, self._alive_at = beat, moved, time.monotonic()
        return time.monotonic() - self._alive_at


def family_of(pid: int) -> list[int]:
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            parents[int(path.parent.name)] = int(path.read_bytes().rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


def _bytes_moved(pid: int) -> int:
    total = 0
    for member in family_of(pid):
        with suppress(OSError):
            total += sum(
                map(int, re.findall(r"^[rw]char: (\d+)", Path(f"/proc/{member}/io").read_text(), re.MULTILINE))
            )
    return total


def new_pulse() -> Path:
    descriptor, path = tempfile.mkstemp(prefix="kiln-pulse-")
    os.close(descriptor)
    os.utime(path, (0, 0))
    return Path(path)
