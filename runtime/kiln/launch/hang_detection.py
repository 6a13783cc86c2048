"""Tells a run that hangs from one that is slow."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_BUSY_BYTES_PER_SECOND = 20_000
"""Ten times what idle helper processes read."""
_BUSY_SHARE_OF_A_CPU = 0.05


class HangDetector:
    """Until the first batch, I/O counts as progress: the run may be copying, indexing or compiling.

    A user's command has no heartbeat file. For it, I/O counts throughout, and so does any output at all. Computing
    does not, since a rank that waits for a lost one spins. With `counts_cpu` it does, and a trickle of output does not.
    """

    def __init__(
        self, processes: Callable[[], list[psutil.Process]], heartbeat: Path | None, *, counts_cpu: bool = False
    ) -> None:
        self._processes, self._heartbeat, self._counts_cpu = processes, heartbeat, counts_cpu
        self._beat, self._alive_at = 0, time.monotonic()
        self._last = time.monotonic(), 0, 0.0

    def silence(self) -> float:
        """Seconds since the last sign of progress. The heartbeat file starts with an mtime of 0."""
        try:
            beat = self._heartbeat.stat().st_mtime_ns if self._heartbeat else 0
        except OSError:  # a temp-file cleaner deleted it, which must not stop a healthy run
            return 0
        is_busy, now = False, time.monotonic()
        if not beat:
            processes, read, written, cpu = self._processes(), 0, 0, 0.0
            for process in processes:
                with suppress(psutil.Error):
                    io, cpu = process.io_counters(), cpu + sum(process.cpu_times()[:4])
                    read, written = read + io.read_chars, written + io.write_chars
            (then, moved, cpu_before), self._last = self._last, (now, read + written, cpu)
            is_busy = abs(read + written - moved) > _BUSY_BYTES_PER_SECOND * (now - then) or _waits_for_lock(processes)
            is_busy |= self._counts_cpu and cpu - cpu_before > _BUSY_SHARE_OF_A_CPU * (now - then)
            beat = 0 if self._heartbeat or self._counts_cpu else written
        if is_busy or beat != self._beat:
            self._beat, self._alive_at = beat, now
        return now - self._alive_at


def _waits_for_lock(processes: list[psutil.Process]) -> bool:
    """Another run is copying or indexing the same data."""
    with suppress(OSError):
        waiting = re.findall(r"-> FLOCK +\w+ +\w+ +(\d+)", Path("/proc/locks").read_text())
        return any(str(process.pid) in waiting for process in processes)
    return False
