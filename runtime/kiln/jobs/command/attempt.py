"""Runs a command once, until it exits, is stopped, hangs or reaches the time limit."""

import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from kiln.errors import print_stderr
from kiln.jobs.command.processes import Processes
from kiln.launch.hang_detection import HangDetector
from kiln.utils.signals import STOP_SIGNALS

PAUSED = 75
_POLL_SECONDS = 0.1
_SECONDS_TO_SAVE = 300
"""A command that runs on for longer after a signal has not been stopped by it."""
_SECONDS_AFTER_A_STALL = 60
_SECONDS_TO_TELL = 3


@dataclass(frozen=True)
class Exit:
    status: int
    """The command's own."""
    signal_number: int = 0
    """The stop signal that it has ended after."""
    is_at_time_limit: bool = False
    silence: float = 0
    """For how many seconds it had hung."""
    died_of_signal: bool = False
    stopped_at: float | None = None
    """When it was told to stop, if it then ended without being killed."""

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
    watch, looked, exit = HangDetector(processes.pid, None), time.time(), Exit(0)
    signalled_at, kill_at, has_told = -math.inf, math.inf, False
    while True:
        status, now = processes.status, time.time()
        for number in set(processes.pass_signals_on()).intersection(STOP_SIGNALS):
            kill_at = now if has_told and number == signal.SIGINT else kill_at
            exit, signalled_at = replace(exit, signal_number=number, stopped_at=now), now
        is_stopping = now - signalled_at < _SECONDS_TO_SAVE or math.isfinite(kill_at)
        poll()
        if status is not None and not (is_stopping and processes.signal_orphans()):
            break
        if now >= kill_at:
            processes.kill()
            status, exit = processes.status, replace(exit, stopped_at=None)
            break
        if status is not None and not has_told and now - (exit.stopped_at or now) > _SECONDS_TO_TELL:
            has_told = True
            print_stderr("waiting for the command's other processes to exit; Ctrl-C kills them")
        if not math.isfinite(kill_at) and limits.is_time_to_stop:
            exit = exit if is_stopping else Exit(0, is_at_time_limit=True, stopped_at=now)
            kill_at = max(limits.deadline, now + 1)
            processes.send(signal.SIGTERM)
        elif not is_stopping and now - looked > min(5, limits.stall_seconds / 5) and limits.stall_seconds < math.inf:
            looked = now
            if (silence := watch.silence()) > limits.stall_seconds:
                exit, kill_at = Exit(0, silence=silence), now + min(_SECONDS_AFTER_A_STALL, limits.stall_seconds)
                processes.send(signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
    status = 128 + signal.SIGKILL if status is None else status
    if not is_stopping:  # someone may have signalled the command itself
        exit = Exit(0, signal_number=status - 128 if status - 128 in STOP_SIGNALS else 0)
    is_paused = exit.is_at_time_limit or status == PAUSED
    return replace(exit, status=status, is_at_time_limit=is_paused, died_of_signal=processes.died_of_signal)
