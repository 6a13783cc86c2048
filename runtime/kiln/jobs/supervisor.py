"""The parent of every job. It owns signals, stalls, the time limit, restarts, the upload and the power-off.

It is small and imports no torch, so it outlives whatever befalls its child.
"""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from kiln.errors import Finding, KilnError, print_stderr
from kiln.jobs.child import Child, Exit
from kiln.jobs.logs import Output, captured
from kiln.jobs.shutdown import Notifier, Shutdown, results_left_behind
from kiln.launch.elastic import ElasticRendezvous, tell_waiting_nodes
from kiln.launch.platforms import Cluster
from kiln.launch.processes import HangDetector, Processes, supervised_processes
from kiln.launch.rank import Ending, Outcome
from kiln.launch.rendezvous import POLL_SECONDS, Rendezvous, RendezvousClient, RendezvousServer, RestartHistory, Start
from kiln.run_files import LOG
from kiln.rundir.folder import marked_alive, watching_stop_requests
from kiln.rundir.manage import is_job
from kiln.rundir.records import RunRecord
from kiln.rundir.secrets import Secrets
from kiln.settings.value_types import seconds_of
from kiln.signals import IGNORED_AT_START, STOP_SIGNALS, Stopped, StopSignal, drop_lost_output, handling
from kiln.storage import Bucket
from kiln.sync.session import SyncProcess, finish_upload, require_writable

_SECONDS_TO_SAVE = 300
"""A child that runs on for longer after a signal has not been stopped by it."""
_SECONDS_FOR_OTHER_RANKS, _SECONDS_TO_RESIZE, _SECONDS_AFTER_A_STALL = 10, 30, 60
_SECONDS_FOR_LEFTOVERS, _SECONDS_TO_TELL = 60, 3

_SECONDS_TO_REPORT = 20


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
        self._exit, self._kill_at, self.got_sigint = Exit(), math.inf, False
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
        hang, idle_limit = HangDetector(processes.members, child.heartbeat), child.stall_seconds
        looked, ended_at, silence, has_told, is_late = time.time(), math.inf, 0.0, False, False
        while True:
            status, now = processes.status, time.time()
            self._handle_signals(insists=has_told)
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
                    ended_at, silence, idle_limit = now, 0, self._idle_limit_of_leftovers(status)
                    hang = HangDetector(processes.members, None, counts_cpu=True)
                if not (idle_limit and (left := processes.members())):
                    return status
                if not has_told and now - ended_at > _SECONDS_TO_TELL:
                    has_told, names = True, ", ".join(sorted({each.info["name"] for each in left}))
                    print_stderr(f"waiting for the command's other processes to exit ({names}); Ctrl-C kills them")
            is_watched = math.isfinite(idle_limit) and (status is not None or not self._is_stopping)
            if is_watched and now - looked > min(5, idle_limit / 5):
                looked = now
                if (silence := hang.silence()) > idle_limit:
                    if status is not None:
                        return status
                    self._stop(min(_SECONDS_AFTER_A_STALL, idle_limit), silence=silence)
            processes.wait(POLL_SECONDS)

    @property
    def _is_stopping(self) -> bool:
        return bool(self._exit.signal_number) or math.isfinite(self._kill_at)

    def _stop(self, seconds: float, **why: Any) -> None:
        self._exit = replace(self._exit, stopped_at=time.time(), **why)
        self._processes.send(signal.SIGTERM)
        self._kill_within(seconds)

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.time() + seconds)

    def _handle_signals(self, *, insists: bool = False) -> None:
        for number in self._processes.take_stop_signals():
            drop_lost_output()
            self.got_sigint |= number == signal.SIGINT
            self._exit = replace(self._exit, signal_number=number, stopped_at=time.time())
            if insists and number == signal.SIGINT:
                self._kill_within(0)
            elif self._child.ranks:
                self._kill_within(self._peer_seconds)
        if not math.isfinite(self._kill_at) and time.time() - (self._exit.stopped_at or math.inf) > _SECONDS_TO_SAVE:
            self._exit = Exit()

    def _follow_other_ranks(self, *, has_one_ended: bool) -> None:
        child, rendezvous, cluster = self._child, self._rendezvous, self._rendezvous.cluster
        if rendezvous.is_ending() or has_one_ended:
            rendezvous.announce(ending=True)
            self._kill_within(
                _SECONDS_FOR_OTHER_RANKS if child.is_built_in or not self._exit.stop else self._peer_seconds
            )
        elif not self._resize and not rendezvous.heard("signal"):
            is_leaving = self._exit.signal_number and cluster.elastic and cluster.node
            if self._exit.stop and not is_leaving:
                rendezvous.announce(signal=self._exit.signal_number or signal.SIGTERM)
            elif cause := f"node {cluster.node} has left." if is_leaving else rendezvous.heard("resize"):
                rendezvous.announce(resize=cause)
                self._resize = cause
                if not is_leaving:
                    self._processes.send(signal.SIGTERM)
                    self._kill_within(self._peer_seconds if child.is_built_in else _SECONDS_TO_RESIZE)
        if number := rendezvous.heard("signal"):
            rendezvous.announce(signal=number)
            if not self._exit.stop:
                self._exit = replace(self._exit, signal_number=number, stopped_at=time.time())
                self._processes.send(number)
                self._kill_within(self._peer_seconds)
        if child.is_built_in and time.time() > child.deadline:  # ranks keep the time limit themselves
            self._kill_within(self._peer_seconds)

    def _idle_limit_of_leftovers(self, status: int) -> float:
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
        self._handle_signals()
        is_late = time.time() + max(0, self._child.seconds_to_stop()) > self._child.deadline
        return self._exit.stop or Exit(is_at_time_limit=is_late).stop


def supervise(child: Child, *, detach: Callable[[], Path] | None = None, is_logged: bool = False) -> NoReturn:
    """`detach` returns only in the background, with the path of the log."""
    settings = child.settings
    shutdown = Shutdown(settings) if settings.shutdown_when and not settings.dry_run else None
    sys.exit(_Supervisor(child, log=detach() if detach else None, is_logged=is_logged).run(shutdown))


class _Supervisor:
    def __init__(self, child: Child, *, log: Path | None, is_logged: bool) -> None:
        """With `log`, all output goes there and nowhere else. `is_logged` copies it to the run folder's log."""
        self._child, self._settings, self._log = child, child.settings, log
        self._is_logged = is_logged and bool(self._record)
        self._secrets, self._early_signal = Secrets(child.words, os.environ, child.script), 0
        self._output: Output | None = None
        self._sync: SyncProcess | None = None
        self._got_sigint = self._is_uploaded = False

    @property
    def _record(self) -> RunRecord | None:
        """If this process keeps the run folder."""
        return self._child.record if self._child.is_main and not self._settings.dry_run else None

    def run(self, shutdown: Shutdown | None) -> int:
        """Returns the exit status."""
        child, settings = self._child, self._settings
        if shutdown:
            shutdown.register()
        with ExitStack() as held:
            held.enter_context(handling(STOP_SIGNALS, self._note_signal))
            if self._log or self._is_logged:
                self._output = held.enter_context(captured(self._log, self._secrets, is_shown=not self._log))
            notifies = child.record and child.is_main and not settings.dry_steps
            notifier = Notifier(settings.notify if notifies else None, child.record.path if child.record else Path())
            with ExitStack() as claims:
                ended = outcome = self._run_child(claims)
                if self._sync:
                    outcome = self._upload(self._sync, ended)
                cause = self._secrets.hide_in(outcome.cause.rstrip().rpartition("\n")[2])
                if outcome.state == "done":
                    notifier.done(*child.result())
                else:
                    notifier.ended(outcome.state, cause)
            if not shutdown:
                if cause := results_left_behind(child):
                    print_stderr(Finding("result", "warning", cause, "copy it before you release the machine."))
                return outcome.status
            is_uploaded = shutdown.after(
                ended, child, self._record, is_cancelled=self._got_sigint, is_uploaded=self._is_uploaded
            )
            return (ended if is_uploaded else outcome).status or int(shutdown.has_failed)

    def _run_child(self, claims: ExitStack) -> Outcome:
        child, has_met = self._child, False
        try:
            with StopSignal().listening():
                if self._early_signal:
                    raise Stopped(self._early_signal)
                has_work = self._open(claims)
            has_met, outcome = True, self._attempts() if has_work else Outcome(Ending.DONE, 0)
        except (Exception, Stopped) as error:
            outcome = Outcome.of(error)
        drop_lost_output()
        self._got_sigint |= outcome.status == 128 + signal.SIGINT
        try:
            child.end(outcome)
        except OSError as error:
            print_stderr(Outcome.of(error))
        if not has_met and outcome.state == "failed" and (child.ranks or child.is_built_in):
            tell_other_nodes(child.cluster, outcome)
        return outcome

    def _open(self, claims: ExitStack) -> bool:
        child, record, settings = self._child, self._record, self._settings
        # A resumed run shows as running from here on. A new one may yet be refused, and must leave no folder.
        present = record.path if record and is_job(record.path) and os.access(record.path, os.W_OK) else None
        for context in (marked_alive(present), watching_stop_requests(present)) if present else ():
            claims.enter_context(context)
        child.prepare()
        if settings.sync and settings.dry_run and child.is_main:
            require_writable(Bucket(settings.sync))
        if not (record := self._record):
            return True
        if record.path != present:
            claims.enter_context(watching_stop_requests(record.path))
            if settings.sync or self._is_logged or child.ranks:
                claims.enter_context(marked_alive(record.path))
        if not (settings.sync or self._is_logged):
            return True
        # torchkiln's own code claims the folder itself, once it has loaded the data.
        with ExitStack() as claim:
            (claim if child.is_built_in else claims).enter_context(record.folder.claimed())
            record.open()
            if self._output and not self._log:
                self._output.log = record.path.absolute() / LOG
            is_unsent = False
            if settings.sync:
                sync = claims.enter_context(closing(SyncProcess(record, settings.sync, child.words, child.script)))
                is_unsent = sync.catch_up(fresh=record.folder.is_fresh(settings), allow_changes=settings.allow_changes)
                self._sync = sync
            return child.open(claims, is_unsent=is_unsent)

    def _attempts(self) -> Outcome:
        child, settings = self._child, self._settings
        cluster = child.cluster if child.ranks else Cluster()
        rendezvous = _rendezvous(cluster, seconds_of(settings.peer_timeout), seconds_of(settings.join_timeout))
        with (
            supervised_processes(ignored=set() if child.is_built_in else IGNORED_AT_START) as processes,
            closing(rendezvous),
        ):
            if self._early_signal:
                raise Stopped(self._early_signal)
            attempts = Attempts(child, processes, rendezvous, self._output, self._sync)
            try:
                outcome = attempts.run()
            finally:
                self._got_sigint |= attempts.got_sigint
        if cluster.elastic and not cluster.node:
            tell_waiting_nodes(cluster, outcome)
        return outcome

    def _upload(self, sync: SyncProcess, outcome: Outcome) -> Outcome:
        """A job that has finished fails if its result is not in the bucket."""
        assert self._record
        if self._output:
            self._output.take_tail()  # so that the log is complete
        try:
            with StopSignal().listening():
                error = finish_upload(sync, self._record, self._settings)
        except Stopped as stopped:
            self._got_sigint |= stopped.signal_number == signal.SIGINT
            print_stderr(outcome := Outcome.of(stopped))
            return outcome
        self._is_uploaded = not error
        if error:
            print_stderr(Finding("sync", "warning", error.cause, error.fix) if outcome.status else error)
        return Outcome.of(error) if error and not outcome.status else outcome

    def _note_signal(self, number: int, frame: object) -> None:
        """Between the phases that answer a signal. A dropped connection must not prevent the upload or the shutdown."""
        drop_lost_output()
        self._early_signal = number
        self._got_sigint |= number == signal.SIGINT


def tell_other_nodes(cluster: Cluster, outcome: Outcome) -> None:
    """Reports a failure from before this node could start, if the other nodes connect soon enough."""
    outcome = replace(outcome, ending=Ending.FAILED, cause=f"on node {cluster.node}, {outcome.cause}")
    if cluster.elastic and not cluster.node:  # they may train without any other
        tell_waiting_nodes(cluster, outcome, _SECONDS_TO_REPORT)
    elif cluster.nodes > 1 and not cluster.elastic:
        with suppress(KilnError, Stopped), StopSignal().listening():
            rendezvous = _rendezvous(cluster, _SECONDS_TO_REPORT, _SECONDS_TO_REPORT)
            rendezvous.wait_for_all(RestartHistory(), lambda: False)
            rendezvous.announce(ending=True)
            rendezvous.settle(outcome)


def _rendezvous(cluster: Cluster, peer_timeout: float, join_timeout: float) -> Rendezvous:
    if cluster.elastic:
        return ElasticRendezvous(cluster, cluster.elastic, peer_timeout=peer_timeout, join_timeout=join_timeout)
    return (RendezvousClient if cluster.node else RendezvousServer)(
        cluster, peer_timeout=peer_timeout, join_timeout=join_timeout
    )
