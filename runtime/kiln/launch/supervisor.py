"""Runs a node's ranks under torchrun: forwards signals, restarts after a lost rank, and keeps the real exit status."""

import math
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.errors import KilnError, print_stderr
from kiln.launch.elastic import ElasticRendezvous, tell_waiting_nodes
from kiln.launch.hang_detection import HangDetector, new_heartbeat_file
from kiln.launch.outcome import NOTES, Ending, Outcome, decisive, read_document, read_notes
from kiln.launch.platforms import Cluster
from kiln.launch.processes import Torchrun
from kiln.launch.rank import FIRST_GPU, JOB_ID, RESTART_CAUSE, STARTED_AT, started_at
from kiln.launch.rendezvous import POLL_SECONDS, Rendezvous, RendezvousClient, RendezvousServer, RestartHistory, Start
from kiln.settings import Settings
from kiln.settings.value_types import seconds_of
from kiln.utils.heartbeat import RANKS_HEARTBEAT
from kiln.utils.signals import STOP_SIGNALS

_GRACE_SECONDS = 10
"""How long the other ranks get to exit after the first one has."""
_SECONDS_TO_REPORT = 20
_SECONDS_FOR_SCRIPT_TO_SAVE = 30
"""As under torchrun, when the nodes of an elastic job change."""


@dataclass(frozen=True, kw_only=True)
class Job:
    cluster: Cluster
    processes: int
    environ: Mapping[str, str]
    script: Sequence[str] = ()
    """A user's script and its arguments; it writes no outcome, and only an elastic job restarts it.

    If empty, ranks run `train`.
    """


def supervise(job: Job, settings: Settings) -> Outcome:
    supervisor = _Supervisor(job, settings)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: supervisor.signals.append(number))
    with closing(supervisor.rendezvous):
        outcome = supervisor.run()
    if job.cluster.elastic and not job.cluster.node:
        tell_waiting_nodes(job.cluster, outcome)
    with suppress(OSError):
        print(supervisor.document, end="", flush=True)
    return outcome


def tell_other_nodes(cluster: Cluster, outcome: Outcome) -> None:
    """Reports a failure from before this node could start, if the other nodes connect soon enough."""
    if cluster.elastic:
        if not cluster.node:  # they may train without any other
            tell_waiting_nodes(cluster, outcome, _SECONDS_TO_REPORT)
        return
    with suppress(KilnError, KeyboardInterrupt):
        rendezvous = _rendezvous(cluster, silence=_SECONDS_TO_REPORT, patience=_SECONDS_TO_REPORT)
        rendezvous.wait_for_all(RestartHistory(), lambda: False)
        rendezvous.announce(ending=True)
        rendezvous.settle(outcome)


def _rendezvous(cluster: Cluster, *, silence: float, patience: float) -> Rendezvous:
    if cluster.elastic:
        return ElasticRendezvous(cluster, cluster.elastic, silence=silence, patience=patience)
    return (RendezvousClient if cluster.node else RendezvousServer)(cluster, silence=silence, patience=patience)


class _Supervisor:
    def __init__(self, job: Job, settings: Settings) -> None:
        self.signals: list[int] = []
        self.document = ""
        """For --json: the summary of the last attempt that left one."""
        # A script has no heartbeat, and the shutdown watchdog handles stalls itself.
        is_watched = not job.script and settings.shutdown_when != "ended"
        self._patience = seconds_of(settings.stall_timeout) if is_watched else math.inf
        self._job, self._max_restarts, self._started_at = job, settings.max_restarts, started_at()
        self._restarts_setting = "--max-restarts"
        if (elastic := job.cluster.elastic) and elastic.max_restarts is not None:
            self._restarts_setting, self._max_restarts = "PET_MAX_RESTARTS", elastic.max_restarts
        self._resize: str | None = None
        """Why this attempt of an elastic job is being stopped, to go on with other nodes."""
        self._silence = seconds_of(settings.peer_timeout)
        self._time_limit = self._started_at + (seconds_of(settings.time_limit) if settings.time_limit else math.inf)
        self.rendezvous = _rendezvous(job.cluster, silence=self._silence, patience=seconds_of(settings.join_timeout))

    def run(self) -> Outcome:
        past = RestartHistory()
        # If all nodes are present, the first attempt starts however short the time limit is.
        while not (past.cause and self._reason_to_stop()) and (
            start := self.rendezvous.wait_for_all(past, self._reason_to_stop)
        ):
            own, past = self._attempt(start), start.past
            if self._job.script and not own.status:
                self.rendezvous.leave()
                return own
            outcome = self.rendezvous.settle(own)
            if not outcome.calls_for_restart or (self._job.script and not self._may_restart_script()):
                return outcome
            if outcome.ending == Ending.RESIZED and (stop := self._reason_to_stop()):
                return stop
            # Each new out-of-memory error halves the micro-batch, so these uncounted restarts cannot repeat forever.
            is_free = outcome.ending == Ending.OUT_OF_MEMORY and outcome.cause != past.cause
            is_free |= outcome.ending == Ending.RESIZED
            past = replace(past, restarts=past.restarts + (not is_free), cause=outcome.cause)
            if past.restarts > self._max_restarts:
                fix = f"{self._restarts_setting} {self._max_restarts} is used up; run the same command to resume."
                return replace(outcome, status=outcome.status if self._job.script else 1, fix=fix)
            print_stderr(f"restarting {'the script' if self._job.script else 'from the last checkpoint'}: {past.cause}")
        return self._reason_to_stop() or self.rendezvous.ended or Outcome(Ending.FAILED)

    def _may_restart_script(self) -> bool:
        return bool(self._job.cluster.elastic) and not self.rendezvous.has_finished_node

    def _attempt(self, start: Start) -> Outcome:
        self._resize = None
        outcome = self._run_ranks(start)
        is_interrupted = outcome.ending <= Ending.CRASHED or outcome.ending == Ending.SIGNALLED
        if self._resize and (is_interrupted or self._job.script):
            self.rendezvous.announce(ending=True)
            return Outcome(Ending.RESIZED, cause=self._resize)
        has_script_failed = self._job.script and outcome.ending == Ending.FAILED and not self._reason_to_stop()
        if has_script_failed and self._may_restart_script():
            # Its status cannot tell a bug from a lost node.
            return replace(_without_note(self.rendezvous.cluster, outcome.status), status=outcome.status)
        return outcome

    def _run_ranks(self, start: Start) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
            heartbeat = new_heartbeat_file(Path(folder))
            torchrun = self._launch(start, folder, heartbeat)
            try:
                silence = self._watch(torchrun, Path(folder), HangDetector(torchrun.pid, heartbeat))
                status = torchrun.status
            finally:
                torchrun.kill()
            notes = read_notes(Path(folder))
            self.document = read_document(Path(folder)) or self.document
        if self._job.script and status == 0:
            return Outcome(Ending.STOPPED, 0)
        self.rendezvous.announce(ending=True)
        if self._job.script and status:
            return Outcome(Ending.FAILED, status)
        stop = self._reason_to_stop()
        if self._job.script and stop:
            return stop
        if silence:
            cause = f"no rank on node {self.rendezvous.cluster.node} has made progress for {silence:.0f} s"
            notes.append(Outcome(Ending.CRASHED, cause=f"{cause}; if they are only slow, raise --stall-timeout."))
        elif len(notes) < self._job.processes:
            notes.append(_without_note(self.rendezvous.cluster, status))
        if stop and any(note.calls_for_restart for note in notes):
            notes.append(replace(stop, cause=f"{stop.cause}, with nothing saved since the last checkpoint"))
        return decisive(notes)

    def _watch(self, torchrun: Torchrun, notes: Path, watch: HangDetector) -> float | None:
        """Waits until the ranks exit or their grace period is over. If they all hang, returns for how many seconds."""
        looked = time.monotonic()
        rendezvous, deadline = self.rendezvous, self._time_limit + self._silence
        is_signalled = is_ending = False
        while torchrun.status is None and time.time() < deadline:
            if (noted := len(read_notes(notes))) == self._job.processes:
                break
            if (rendezvous.is_ending() or noted) and not is_ending:
                rendezvous.announce(ending=True)
                is_ending, deadline = True, min(deadline, time.time() + _GRACE_SECONDS)
            if not self.signals and (number := rendezvous.signal_elsewhere()):
                self.signals.append(number)
            if not (is_signalled or is_ending or self._resize) and (cause := self._cause_to_resize()):
                rendezvous.announce(resize=cause)
                seconds = _SECONDS_FOR_SCRIPT_TO_SAVE if self._job.script and not self.signals else self._silence
                self._resize, deadline = cause, min(deadline, time.time() + seconds)
            if self.signals and not is_signalled:
                if not self._is_dispensable():
                    rendezvous.announce(signal=self.signals[0])
                is_signalled, deadline = True, min(deadline, time.time() + self._silence)
            if (signals := self.signals or [signal.SIGTERM] * bool(self._resize)) and not torchrun.pass_on(signals):
                break
            if math.isfinite(self._patience) and time.monotonic() - looked > min(5, self._patience / 5):
                looked = time.monotonic()
                if not (is_signalled or is_ending or self._resize) and (silence := watch.silence()) > self._patience:
                    return silence
            time.sleep(POLL_SECONDS)
        return None

    def _is_dispensable(self) -> bool:
        return bool(self._job.cluster.elastic and self._job.cluster.node)

    def _cause_to_resize(self) -> str | None:
        if self.signals and self._is_dispensable() and not self.rendezvous.signal_elsewhere():
            return f"node {self.rendezvous.cluster.node} has left."
        return self.rendezvous.heard("resize")

    def _reason_to_stop(self) -> Outcome | None:
        if self.signals:
            name = signal.Signals(self.signals[0]).name
            return Outcome(Ending.SIGNALLED, 128 + self.signals[0], f"stopped by {name}")
        return Outcome(Ending.SIGNALLED, 75, "paused at the time limit") if time.time() > self._time_limit else None

    def _launch(self, start: Start, notes: str, heartbeat: Path) -> Torchrun:
        job, cluster = self._job, self.rendezvous.cluster
        options = [f"--nnodes={cluster.nodes}", f"--node_rank={cluster.node}", f"--nproc_per_node={job.processes}"]
        options += [f"--master_addr={cluster.address}", f"--master_port={start.port}", "--monitor_interval=0.1"]
        options += [f"--rdzv_id={cluster.elastic.id}"] if cluster.elastic else []
        # By default gloo uses the host name's address, which other nodes often cannot reach.
        defaults = {"TORCH_CPP_LOG_LEVEL": "ERROR"} | (
            {"GLOO_SOCKET_IFNAME": start.interface} if start.interface else {}
        )
        variables = {**defaults, **job.environ, STARTED_AT: str(self._started_at), FIRST_GPU: str(cluster.first_gpu)}
        if job.script:
            return Torchrun(options, job.script, variables)
        variables |= {NOTES: notes, JOB_ID: start.past.job, RESTART_CAUSE: start.past.cause, "PYTHONSAFEPATH": "1"}
        return Torchrun([*options, "--module"], ["kiln", "train"], variables | {RANKS_HEARTBEAT: str(heartbeat)})


def _without_note(cluster: Cluster, status: int | None) -> Outcome:
    place = f"a rank on node {cluster.node}"
    if status is None:
        return Outcome(Ending.LOST_PEER, cause=f"{place} did not exit with the others.")
    how = f"was killed by {signal.Signals(status - 128).name}" if 128 < status < 160 else f"exited with status {status}"
    return Outcome(Ending.CRASHED, cause=f"{place} {how}.")
