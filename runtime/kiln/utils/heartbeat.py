"""A run's heartbeat, for the ranks' supervisor and the shutdown watchdog."""

import os
import time
from contextlib import suppress
from pathlib import Path

HEARTBEAT, RANKS_HEARTBEAT = "KILN_PULSE", "KILN_RANKS_PULSE"
"""Variables that name the files to touch."""
_SECONDS_APART = 0.5
_last = 0.0


def tell_done() -> None:
    """The training has succeeded, whatever the command's status will be."""
    if path := os.environ.get(HEARTBEAT):
        with suppress(OSError):
            Path(path).write_text("done")


def heartbeat() -> None:
    global _last
    if (now := time.monotonic()) - _last > _SECONDS_APART:
        _last = now
        for path in filter(None, map(os.environ.get, (HEARTBEAT, RANKS_HEARTBEAT))):
            with suppress(OSError):
                os.utime(path)
