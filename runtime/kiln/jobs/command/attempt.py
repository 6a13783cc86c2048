"""Runs a command once, until it exits, is stopped, hangs or reaches the time limit."""

import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from kiln.jobs.command.processes import Processes
from kiln.launch.hang_detection import HangDetector
from kiln.utils.signals import STOP_SIGNALS

PAUSED = 75
_POLL_SECONDS = 0.1
_SECONDS_TO_SAVE = 300
"""A command that runs on for longer after a signal has not been stopped by it."""
_SECONDS_AFTER_A_STALL = 60


@dataclass(frozen=True)
class Exit:
    status: int
    """The command's own."""
    signal_number: int = 0
    """The stop signal that it has ended after."""
    is_at_time_limit: bool = False
    silence: float = 0
    """For how many seconds it had hung."""

    @property
    def is_stopped(self) -> bool:
        return not self.silence and bool(self.signal_number or self.is_at_time_limit)


@dataclass(frozen=True)
class Limits:
    deadline: float = math.inf
    """In seconds since the epoch."""
    seconds_to_stop: Callable[[], float] = lambda: 0
    stall_seconds: float = math.inf

    @property
    def is_time_to_stop(self) -> bool:
        return time.time() + self.seconds_to_stop() > self.deadline


def wait_for_exit(processes: Processes, limits: Limits, poll: Callable[[], None]) -> Exit:
    watch, looked = HangDetector(processes.pid, None), time.time()
    number, signalled_at, is_paused, silence, kill_at = 0, -math.inf, False, 0.0, math.inf
    while True:
        status, now = processes.status, time.time()
        for received in processes.pass_signals_on():
            number, signalled_at = (received, now) if received in STOP_SIGNALS else (number, signalled_at)
        is_stopping = now - signalled_at < _SECONDS_TO_SAVE or math.isfinite(kill_at)
        poll()
        if status is not None and not (is_stopping and processes.signal_orphans()):
            break
        if now > kill_at:
            processes.kill()
            status = processes.status
            break
        if not math.isfinite(kill_at) and limits.is_time_to_stop:
            is_paused, kill_at = not is_stopping, max(limits.deadline, now + 1)
            processes.send(signal.SIGTERM)
        elif not is_stopping and now - looked > min(5, limits.stall_seconds / 5) and limits.stall_seconds < math.inf:
            looked = now
            if (quiet := watch.silence()) > limits.stall_seconds:
                silence, kill_at = quiet, now + min(_SECONDS_AFTER_A_STALL, limits.stall_seconds)
                processes.send(signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
    status = 128 + signal.SIGKILL if status is None else status
    if not is_stopping:  # someone may have signalled the command itself
        number = status - 128 if status - 128 in STOP_SIGNALS else 0
    return Exit(status, 0 if is_paused else number, is_paused or status == PAUSED, silence)
