"""Tells a run that hangs from one that is slow."""

import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kiln.launch.processes import process_table

_BUSY_BYTES_PER_SECOND = 20_000
"""Ten times what idle helper processes read."""


class HangDetector:
    """Until the first batch, I/O counts as progress: the run may be copying, indexing or compiling.

    A user's script has no heartbeat file. For it, I/O counts throughout, and so does any output at all.
    """

    def __init__(self, pid: int, heartbeat: Path | None) -> None:
        self._pid, self._heartbeat = pid, heartbeat
        self._beat, self._alive_at, self._last = 0, time.monotonic(), (time.monotonic(), 0)

    def silence(self) -> float:
        """Seconds since the last sign of progress. The heartbeat file starts with an mtime of 0."""
        try:
            beat = self._heartbeat.stat().st_mtime_ns if self._heartbeat else _bytes_moved(process_tree(self._pid), "w")
        except OSError:  # a temp-file cleaner deleted it, which must not stop a healthy run
            return 0
        if beat != self._beat or (not (self._heartbeat and beat) and self._is_busy()):
            self._beat, self._alive_at = beat, time.monotonic()
        return time.monotonic() - self._alive_at

    def _is_busy(self) -> bool:
        tree, now = process_tree(self._pid), time.monotonic()
        (then, before), self._last = self._last, (now, moved := _bytes_moved(tree))
        return abs(moved - before) > _BUSY_BYTES_PER_SECOND * (now - then) or _waits_for_lock(tree)


def process_tree(pid: int) -> list[int]:
    table, tree = process_table(), [pid]
    for member in tree:
        tree += [child for child, parent, _ in table if parent == member]
    return tree


def _waits_for_lock(tree: list[int]) -> bool:
    """Another run is copying or indexing the same data."""
    with suppress(OSError):
        waiting = re.findall(r"-> FLOCK +\w+ +\w+ +(\d+)", Path("/proc/locks").read_text())
        return any(int(pid) in tree for pid in waiting)
    return False


def _bytes_moved(tree: list[int], ways: str = "rw") -> int:
    total = 0
    for member in tree:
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
