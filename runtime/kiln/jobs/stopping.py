"""Asks jobs to save and stop, and waits for them."""

import time
from contextlib import suppress
from pathlib import Path

from kiln.errors import InputError
from kiln.jobs.liveness import is_alive
from kiln.rundir.stop_requests import STOP, ask_to_stop

_POLL_SECONDS = 0.25


def stop_jobs(paths: list[Path], *, seconds: float) -> list[Path]:
    """Returns the jobs that are still running."""
    deadline = time.monotonic() + seconds
    running = list(filter(is_alive, paths))
    while running:
        for path in running:
            try:
                ask_to_stop(path)  # repeatedly, since a job that is still starting ignores the first as stale
            except OSError as error:
                raise InputError(
                    f"cannot ask {path} to stop: {error.strerror}.", "run this as the user who owns the run."
                ) from None
        time.sleep(_POLL_SECONDS)
        running = list(filter(is_alive, running))
        if time.monotonic() > deadline:
            break
    for path in set(paths) - set(running):
        with suppress(OSError):
            (path / STOP).unlink()
    return running
