"""A run's sign of life, for the process that waits to power the machine off."""

import os
import time
from contextlib import suppress

PULSE = "KILN_PULSE"
"""The file whose time is set."""
_SECONDS_APART = 0.5
_last = 0.0


def pulse() -> None:
    global _last
    if (now := time.monotonic()) - _last > _SECONDS_APART:
        _last = now
        if path := os.environ.get(PULSE):
            with suppress(OSError):
                os.utime(path)
