"""Runs a node's ranks under torchrun: passes signals on, restarts after a lost rank, and gives the true exit status."""

import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.launch.meeting import POLL_SECONDS, Guest, Host, Meeting, Start
from kiln.launch.outcome import NOTES, Ending, Outcome, decisive, read_notes
from kiln.launch.platforms import Cluster
from kiln.launch.processes import Torchrun
from kiln.launch.rank import FIRST_CARD, RESTART_CAUSE, STARTED_AT, started_at
from kiln.settings import Settings
from kiln.settings.kinds import seconds_of
from kiln.signals import STOP_SIGNALS

_GRACE_SECONDS = 10
"""For the ranks to end by themselves, once one has."""


@dataclass(frozen=True, kw_only=True)
class Job:
    cluster: Cluster
    processes: int
    environ: Mapping[str, str]
    script: Sequence[str] = ()
    """A user's, with its arguments. It leaves no notes, and is never restarted. Without one, the ranks run `train`."""


def supervise(job: Job, settings: Settings) -> Outcome:
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: signals.append(number))
    job = replace(job, environ={**job.environ, STARTED_AT: str(started_at()), FIRST_CARD: str(job.cluster.first_card)})
    silence, patience = seconds_of(settings.peer_timeout), seconds_of(settings.join_timeout)
    meeting = (Guest if job.cluster.node else Host)(job.cluster, silence=silence, patience=patience)
    restarts, cause = 0, ""
    while start := meeting.wait_for_all(cause, lambda: bool(signals)):
        outcome = meeting.settle(_attempt(job, start, meeting, signals))
        if not outcome.calls_for_restart or job.script:
            return outcome
        # Running out of memory halves the micro-batch, so it cannot go on for ever.
        restarts, cause = restarts + (outcome.ending != Ending.OUT_OF_MEMORY), outcome.cause
        if restarts > settings.max_restarts:
            fix = f"--max-restarts {settings.max_restarts} is used up; the same command goes on from the checkpoint."
            return replace(outcome, status=1, fix=fix)
        print(f"starting again from the last checkpoint: {cause}", file=sys.stderr, flush=True)
    return _signalled(signals)


def _attempt(job: Job, start: Start, meeting: Meeting, signals: list[int]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
        torchrun = _launch(job, start, meeting, folder)
        deadline = None
        try:
            while torchrun.status is None and len(notes := read_notes(Path(folder))) < job.processes:
                if signals and not torchrun.pass_on(signals):
                    break
                if (meeting.is_ending() or notes) and deadline is None:
                    meeting.announce_ending()
                    deadline = time.monotonic() + _GRACE_SECONDS
                if deadline and time.monotonic() > deadline:
                    break
                time.sleep(POLL_SECONDS)
            status = torchrun.status
        finally:
            torchrun.kill()
        meeting.announce_ending()
        if job.script and status is not None:
            return Outcome(Ending.FAILED, status) if status else Outcome(Ending.STOPPED, 0)
        outcomes = read_notes(Path(folder)) + ([_signalled(signals)] if signals else [])
        if len(read_notes(Path(folder))) < job.processes:
            outcomes.append(_without_note(job, status))
        return decisive(outcomes)


def _launch(job: Job, start: Start, meeting: Meeting, notes: str) -> Torchrun:
    cluster = job.cluster
    options = [f"--nnodes={cluster.nodes}", f"--node_rank={cluster.node}", f"--nproc_per_node={job.processes}"]
    options += [f"--master_addr={cluster.address}", f"--master_port={start.port}", "--monitor_interval=0.1"]
    variables = dict(job.environ)
    # Left to itself, gloo takes the host name's address, which is often one that only this machine reaches.
    if interface := meeting.interface():
        variables.setdefault("GLOO_SOCKET_IFNAME", interface)
    variables.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if job.script:
        return Torchrun(options, job.script, variables)
    variables |= {NOTES: notes, "PYTHONSAFEPATH": "1"} | (
        {RESTART_CAUSE: start.restart_cause} if start.restart_cause else {}
    )
    return Torchrun([*options, "--module"], ["kiln", "train"], variables)


def _without_note(job: Job, status: int | None) -> Outcome:
    place = f"a rank on node {job.cluster.node}"
    if status is None:
        return Outcome(Ending.LOST_PEER, cause=f"{place} did not end with the others.")
    how = f"was killed by {signal.Signals(status - 128).name}" if 128 < status < 160 else f"ended with status {status}"
    return Outcome(Ending.CRASHED, cause=f"{place} {how}.")


def _signalled(signals: list[int]) -> Outcome:
    return Outcome(Ending.SIGNALLED, 128 + signals[0], f"stopped by {signal.Signals(signals[0]).name}")
