"""Tells a run that hangs from one that is slow."""

import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kiln.launch.processes import process_table

_BUSY_BYTES_A_SECOND = 20_000
"""Ten times what idle helpers read."""


class HangDetector:
    """Until its first batch a run lives by what it reads and writes: it may be copying, indexing or compiling.

    A script has no `pulse`. It lives in that way throughout, and by the least that it prints.
    """

    def __init__(self, pid: int, heartbeat: Path | None) -> None:
        self._pid, self._heartbeat = pid, heartbeat
        self._beat, self._alive_at, self._last = 0, time.monotonic(), (time.monotonic(), 0)

    def silence(self) -> float:
        """Seconds since the last sign of life. The pulse's file starts with the time 0."""
        try:
            beat = self._heartbeat.stat().st_mtime_ns if self._heartbeat else _bytes_moved(process_tree(self._pid), "w")
        except OSError:  # a cleaner has taken it, and a healthy run must not pay for that
            return 0
        if beat != self._beat or (not (self._heartbeat and beat) and self._is_busy()):
            self._beat, self._alive_at = beat, time.monotonic()
        return time.monotonic() - self._alive_at

    def _is_busy(self) -> bool:
        family, now = process_tree(self._pid), time.monotonic()
        (then, before), self._last = self._last, (now, moved := _bytes_moved(family))
        return abs(moved - before) > _BUSY_BYTES_A_SECOND * (now - then) or _waits_for_lock(family)


def process_tree(pid: int) -> list[int]:
    table, family = process_table(), [pid]
    for member in family:
        family += [child for child, parent, _ in table if parent == member]
    return family


def _waits_for_lock(family: list[int]) -> bool:
    """Another run is copying or indexing the same data."""
    with suppress(OSError):
        waiting = re.findall(r"-> FLOCK +\w+ +\w+ +(\d+)", Path("/proc/locks").read_text())
        return any(int(pid) in family for pid in waiting)
    return False


def _bytes_moved(family: list[int], ways: str = "rw") -> int:
    total = 0
    for member in family:
        with suppress(OSError):
            total += sum(
                map(int, re.findall(rf"^[{ways}]char: (\d+)", Path(f"/proc/{member}/io").read_text(), re.MULTILINE))
            )
    return total


def new_heartbeat_file(folder: Path | None = None) -> Path:
    descriptor, path = tempfile.mkstemp(prefix="kiln-pulse-", dir=folder)
    os.close(descriptor)
    os.utime(path, (0, 0))
    return Path(path)
