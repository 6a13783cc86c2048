"""The parent of every job. It owns signals, stalls, the time limit, restarts, the upload, --notify and the power-off.

It is small and imports no torch, so it outlives whatever befalls its child.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from kiln.errors import KilnError, print_stderr
from kiln.jobs.attempts import Attempts
from kiln.jobs.child import Child
from kiln.jobs.notify import Notifier
from kiln.jobs.output import Output, captured
from kiln.jobs.shutdown import Shutdown
from kiln.launch.elastic import ElasticRendezvous, tell_waiting_nodes
from kiln.launch.outcome import Ending, Outcome
from kiln.launch.platforms import Cluster
from kiln.launch.processes import supervised_processes
from kiln.launch.rendezvous import Rendezvous, RendezvousClient, RendezvousServer, RestartHistory
from kiln.run_files import LOG
from kiln.rundir.liveness import marked_alive
from kiln.rundir.manage import is_job
from kiln.rundir.records import RunRecord
from kiln.rundir.secrets import Secrets
from kiln.rundir.stop_requests import watching_stop_requests
from kiln.settings.value_types import seconds_of
from kiln.signals import IGNORED_AT_START, STOP_SIGNALS, Stopped, StopSignal, drop_lost_output, handling
from kiln.storage.bucket import Bucket
from kiln.sync.session import SyncProcess, finish_upload, require_writable
from kiln.system.checks.finding import Finding

_SECONDS_TO_REPORT = 20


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
        self._has_heard_ctrl_c = self._is_uploaded = False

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
                return outcome.status
            is_uploaded = shutdown.after(
                ended, child, self._record, is_cancelled=self._has_heard_ctrl_c, is_uploaded=self._is_uploaded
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
        self._has_heard_ctrl_c |= outcome.status == 128 + signal.SIGINT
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
                self._has_heard_ctrl_c |= attempts.has_heard_ctrl_c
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
            self._has_heard_ctrl_c |= stopped.signal_number == signal.SIGINT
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
        self._has_heard_ctrl_c |= number == signal.SIGINT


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


def _rendezvous(cluster: Cluster, silence: float, patience: float) -> Rendezvous:
    if cluster.elastic:
        return ElasticRendezvous(cluster, cluster.elastic, silence=silence, patience=patience)
    return (RendezvousClient if cluster.node else RendezvousServer)(cluster, silence=silence, patience=patience)
