"""The supervisor's one loop: it starts the child, watches it, stops it, and starts it again."""

import math
import signal
import time
from dataclasses import dataclass, replace
from typing import Any

from kiln.errors import print_stderr
from kiln.jobs.child import Child, Exit
from kiln.jobs.output import Output
from kiln.launch.hang_detection import HangDetector
from kiln.launch.outcome import Ending, Outcome
from kiln.launch.processes import Processes
from kiln.launch.rendezvous import POLL_SECONDS, Rendezvous, RestartHistory, Start
from kiln.settings.value_types import seconds_of
from kiln.signals import drop_lost_output
from kiln.sync.session import SyncProcess

_SECONDS_TO_SAVE = 300
"""A child that runs on for longer after a signal has not been stopped by it."""
_SECONDS_FOR_OTHER_RANKS, _SECONDS_TO_RESIZE, _SECONDS_AFTER_A_STALL = 10, 30, 60
_SECONDS_FOR_LEFTOVERS, _SECONDS_TO_TELL = 60, 3


@dataclass
class Attempts:
    """Starts the child, on all nodes together, until it ends for good."""

    _child: Child
    _processes: Processes
    _rendezvous: Rendezvous
    _output: Output | None
    _sync: SyncProcess | None

    def __post_init__(self) -> None:
        self._peer_seconds = seconds_of(self._child.settings.peer_timeout)
        self._exit, self._kill_at, self.has_heard_ctrl_c = Exit(), math.inf, False
        self._resize: str | None = None
        """Why this attempt of an elastic job is being stopped, to go on with other nodes."""

    def run(self) -> Outcome:
        child, rendezvous, past = self._child, self._rendezvous, RestartHistory()
        setting, most = "--max-restarts", child.max_restarts
        if child.ranks and (elastic := child.cluster.elastic) and elastic.max_restarts is not None:
            setting, most = "PET_MAX_RESTARTS", elastic.max_restarts
        # If all nodes are present, the first attempt starts however short the time limit is.
        while start := rendezvous.wait_for_all(past, self._reason_to_stop):
            own, past = self._attempt(start), start.past
            if not (child.is_built_in or own.status):
                rendezvous.leave()
                return own
            rendezvous.announce(ending=True)
            outcome = rendezvous.settle(own)
            if not outcome.calls_for_restart or rendezvous.has_finished_node:
                return outcome
            if stop := self._reason_to_stop():
                return stop if child.is_built_in or outcome.ending == Ending.RESIZED else outcome
            # Each new out-of-memory error halves the micro-batch, so these uncounted restarts cannot repeat forever.
            is_free = outcome.ending in (Ending.OUT_OF_MEMORY, Ending.GRAPHS_FAILED) and outcome.cause != past.cause
            is_free |= outcome.ending == Ending.RESIZED
            past = replace(past, restarts=past.restarts + (not is_free), cause=outcome.cause)
            if past.restarts > most:
                used_up = f"{setting} {most} is used up"
                if child.is_built_in:
                    return replace(outcome, status=1, fix=f"{used_up}; run the same command to resume.")
                return replace(outcome, fix=outcome.fix or f"{used_up}.") if most else outcome
            child.restarting(past.cause, past.restarts, most)
            if self._sync and not child.is_built_in:
                self._sync.repair()
        return self._reason_to_stop() or rendezvous.ended or Outcome(Ending.FAILED)

    def _attempt(self, start: Start) -> Outcome:
        child, processes = self._child, self._processes
        self._exit, self._kill_at, self._resize = replace(self._exit, silence=0), math.inf, None
        if self._output:
            self._output.take_tail()  # which is not the child's
        child.start(processes, self._rendezvous.cluster, start)
        status = self._watch()
        has_crashed = status and not self._exit.stop and not child.is_built_in
        if status is None or has_crashed or self._exit.silence or time.time() >= self._kill_at:
            processes.kill()  # what is left of it may hold a GPU
        exit = replace(self._exit, status=status, died_of_signal=processes.died_of_signal)
        if child.is_built_in and status is None and not exit.stop and time.time() > child.deadline:
            exit = replace(exit, is_at_time_limit=True)
        exit = replace(exit, output=self._output.take_tail()) if self._output else exit
        outcome = child.outcome_of(exit, self._rendezvous.cluster)
        is_interrupted = outcome.ending <= Ending.CRASHED or outcome.ending == Ending.SIGNALLED
        if self._resize and (is_interrupted or not child.is_built_in):
            return Outcome(Ending.RESIZED, cause=self._resize)
        return outcome

    def _watch(self) -> int | None:
        """Waits until the child has exited, with what it has started. Returns its status, or None to have it killed."""
        child, processes = self._child, self._processes
        hang, patience = HangDetector(processes.members, child.heartbeat), child.stall_seconds
        looked, ended_at, silence, has_told, is_late = time.time(), math.inf, 0.0, False, False
        while True:
            status, now = processes.status, time.time()
            self._heed_signals(insists=has_told)
            reports = child.poll()
            if child.ranks:
                self._follow_other_ranks(has_one_ended=bool(reports))
            if not is_late and now + child.seconds_to_stop() > child.deadline:
                if status == 0 and not self._is_stopping and silence > _SECONDS_TO_TELL:  # only idle helpers are left
                    return status
                is_late = True
                self._stop(max(child.deadline - now, 1), is_at_time_limit=not self._is_stopping)
            if not processes.deliver_signals() or now >= self._kill_at or (child.ranks and reports == child.ranks):
                return processes.status
            if status is not None:
                if ended_at > now:  # from here on, what is watched is what the child has left behind
                    ended_at, silence, patience = now, 0, self._patience_with_leftovers(status)
                    hang = HangDetector(processes.members, None, counts_cpu=True)
                if not (patience and (left := processes.members())):
                    return status
                if not has_told and now - ended_at > _SECONDS_TO_TELL:
                    has_told, names = True, ", ".join(sorted({each.info["name"] for each in left}))
                    print_stderr(f"waiting for the command's other processes to exit ({names}); Ctrl-C kills them")
            is_watched = math.isfinite(patience) and (status is not None or not self._is_stopping)
            if is_watched and now - looked > min(5, patience / 5):
                looked = now
                if (silence := hang.silence()) > patience:
                    if status is not None:
                        return status
                    self._stop(min(_SECONDS_AFTER_A_STALL, patience), silence=silence)
            processes.wait(POLL_SECONDS)

    @property
    def _is_stopping(self) -> bool:
        return bool(self._exit.signal_number) or math.isfinite(self._kill_at)

    def _stop(self, seconds: float, **why: Any) -> None:
        self._exit = replace(self._exit, stopped_at=time.time(), **why)
        self._processes.send(signal.SIGTERM)
        self._allow(seconds)

    def _allow(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.time() + seconds)

    def _heed_signals(self, *, insists: bool = False) -> None:
        for number in self._processes.take_stop_signals():
            drop_lost_output()
            self.has_heard_ctrl_c |= number == signal.SIGINT
            self._exit = replace(self._exit, signal_number=number, stopped_at=time.time())
            if insists and number == signal.SIGINT:
                self._allow(0)
            elif self._child.ranks:
                self._allow(self._peer_seconds)
        if not math.isfinite(self._kill_at) and time.time() - (self._exit.stopped_at or math.inf) > _SECONDS_TO_SAVE:
            self._exit = Exit()

    def _follow_other_ranks(self, *, has_one_ended: bool) -> None:
        child, rendezvous, cluster = self._child, self._rendezvous, self._rendezvous.cluster
        if rendezvous.is_ending() or has_one_ended:
            rendezvous.announce(ending=True)
            self._allow(_SECONDS_FOR_OTHER_RANKS if child.is_built_in or not self._exit.stop else self._peer_seconds)
        elif not self._resize and not rendezvous.heard("signal"):
            is_leaving = self._exit.signal_number and cluster.elastic and cluster.node
            if self._exit.stop and not is_leaving:
                rendezvous.announce(signal=self._exit.signal_number or signal.SIGTERM)
            elif cause := f"node {cluster.node} has left." if is_leaving else rendezvous.heard("resize"):
                rendezvous.announce(resize=cause)
                self._resize = cause
                if not is_leaving:
                    self._processes.send(signal.SIGTERM)
                    self._allow(self._peer_seconds if child.is_built_in else _SECONDS_TO_RESIZE)
        if number := rendezvous.heard("signal"):
            rendezvous.announce(signal=number)
            if not self._exit.stop:
                self._exit = replace(self._exit, signal_number=number, stopped_at=time.time())
                self._processes.send(number)
                self._allow(self._peer_seconds)
        if child.is_built_in and time.time() > child.deadline:  # ranks keep the time limit themselves
            self._allow(self._peer_seconds)

    def _patience_with_leftovers(self, status: int) -> float:
        """For how long they may do nothing. A background process may still be writing the result."""
        settings = self._child.settings
        if self._child.is_built_in or (status and not self._is_stopping):
            return 0
        if self._is_stopping:
            return _SECONDS_TO_SAVE
        if settings.shutdown_when:
            return seconds_of(settings.stall_timeout)
        return _SECONDS_FOR_LEFTOVERS if settings.sync else 0

    def _reason_to_stop(self) -> Outcome | None:
        self._heed_signals()
        is_late = time.time() + max(0, self._child.seconds_to_stop()) > self._child.deadline
        return self._exit.stop or Exit(is_at_time_limit=is_late).stop
