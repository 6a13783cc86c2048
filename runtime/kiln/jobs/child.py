"""What a supervisor runs: the interface, the child for torchkiln's own jobs, and the cause of a failure."""

import ctypes
import math
import os
import re
import shutil
import signal
import sys
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from kiln.errors import print_stderr
from kiln.launch.platforms import Cluster, read_cluster
from kiln.launch.processes import Processes
from kiln.launch.rank import (
    CUDA_GRAPHS_FAILURE,
    DOCUMENT,
    FIRST_GPU,
    HEARTBEAT,
    JOB_ID,
    REPORTS,
    RESTART_CAUSE,
    Ending,
    Outcome,
    command_id,
    exit_soon,
    gpus_for,
    is_launched,
    is_main_process,
    report,
    report_to,
    reported,
    require_gpu_per_rank,
    root_cause,
    started_at,
)
from kiln.launch.rendezvous import Start
from kiln.rundir.records import RunRecord
from kiln.settings import Settings
from kiln.settings.value_types import seconds_of
from kiln.signals import PAUSED, STOP_SIGNALS, Stopped, StopSignal, drop_lost_output
from kiln.sync.manifest import Entries, SyncState
from kiln.system.machine import Machine

_ON_THE_GPU = re.compile(r"CUDA (error: )?out of memory|CU[A-Z]+_STATUS_ALLOC(ATION)?_FAILED|cuda\.OutOfMemoryError")
_ON_THE_HOST = re.compile(r"can't allocate memory|\bMemoryError\b|Cannot allocate memory|std::bad_alloc")
_KILLED = re.compile(r"\bKilled\b|SIGKILL")
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Interrupt)\b.*)")
_OF_A_LAUNCHER = ("ChildFailedError", "CalledProcessError")
_LAST_LINES = 100


@dataclass(frozen=True)
class Failure:
    cause: str
    fix: str = ""
    is_out_of_memory: bool = False


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)))
    return 0


def failure_of(name: str, status: int, output: str, *, has_oom_kill: bool) -> Failure:
    lines = [line.strip() for line in output.splitlines() if line.strip()][-_LAST_LINES:]
    lines = lines[:-1] if lines[1:] and lines[-1].startswith("fix: ") else lines  # of a `train` within it
    errors = [found[1] for line in lines if (found := _EXCEPTION.match(line))]
    # A launcher's own error follows that of the rank.
    last = next(
        (each for each in errors[::-1] if not any(word in each for word in _OF_A_LAUNCHER)), "".join(lines[-1:])
    )
    if _ON_THE_GPU.search(last):
        fix = "lower the batch size per GPU and raise gradient accumulation, or use gradient checkpointing or LoRA."
        return Failure(f"{name} ran out of GPU memory: {last[:300]}", fix, is_out_of_memory=True)
    is_killed = status == 128 + signal.SIGKILL or any(map(_KILLED.search, lines))
    if _ON_THE_HOST.search(last) or (has_oom_kill and is_killed):
        fix = "use fewer data loader workers, a smaller batch size or a streamed dataset, or a machine with more RAM."
        return Failure(f"{name} ran out of memory (RAM).", fix, is_out_of_memory=True)
    if status - 128 in set(signal.Signals):
        return Failure(f"{name} was killed by {signal.Signals(status - 128).name}.")
    return Failure(f"{name} exited with status {status}" + (f": {last[:300]}" if last else "."))


@dataclass(frozen=True, kw_only=True)
class Exit:
    """What the supervisor has seen of an attempt."""

    status: int | None = None
    """The child's own. None if it had to be killed."""
    signal_number: int = 0
    """The stop signal that it has ended after."""
    is_at_time_limit: bool = False
    silence: float = 0
    """For how many seconds it had hung."""
    died_of_signal: bool = False
    stopped_at: float | None = None
    """When it was told to stop."""
    output: str = ""
    """Its last lines, if it has a log."""

    @property
    def stop(self) -> Outcome | None:
        if self.silence:
            return None
        if self.is_at_time_limit:
            return Outcome(Ending.SIGNALLED, PAUSED, "paused at the time limit")
        if self.signal_number:
            return Outcome(Ending.SIGNALLED, 128 + self.signal_number, str(Stopped(self.signal_number)))
        return None


class Child(ABC):
    is_built_in = True
    """Whether it is torchkiln's code, which reports how it ended and keeps the time limit itself."""
    words: Sequence[str] = ()
    script = ""
    """With `words`: where secrets may have been given."""
    heartbeat: Path | None = None
    stall_seconds = math.inf

    def __init__(self, settings: Settings, record: RunRecord | None) -> None:
        self.settings, self.max_restarts = settings, settings.max_restarts
        self.cluster = Cluster() if is_launched() else read_cluster(os.environ)
        self.is_main = is_main_process(self.cluster.node)
        self.record = record
        self.ranks = 0
        """How many torchrun starts on this node. With 0 there is no torchrun, and the node does not meet the others."""
        self.deadline = started_at() + seconds_of(settings.time_limit) if settings.time_limit else math.inf

    @abstractmethod
    def prepare(self) -> None:
        """Checks what can be checked before the folder is touched."""

    def open(self, held: ExitStack, *, is_unsent: bool) -> bool:
        """With the folder claimed and up to date with its bucket. False if there is nothing to run."""
        return True

    @abstractmethod
    def start(self, processes: Processes, cluster: Cluster, start: Start) -> None: ...

    def poll(self) -> int:
        """Returns how many ranks have reported their end."""
        return 0

    def seconds_to_stop(self) -> float:
        """How long before the time limit it must be signalled."""
        return -math.inf

    @abstractmethod
    def outcome_of(self, exit: Exit, cluster: Cluster) -> Outcome: ...

    @abstractmethod
    def end(self, outcome: Outcome) -> None:
        """After the last attempt, records and tells how the job has ended."""

    def restarting(self, cause: str, restarts: int, most: int) -> None:
        print_stderr(f"restarting from the last checkpoint: {cause}")

    def result(self) -> tuple[dict[str, Any], str]:
        """For --notify: the summary, and the closing words if they are not those of a run."""
        return self.record.summary() if self.record else {}, ""

    def reason_to_stay_on(self, outcome: Outcome) -> str | None:
        """Why the bucket may lack a result, though it has the whole folder."""
        path = next((path for path, entry in self.uploaded().items() if entry.is_altered), None)
        return path and f"{path} holds text that looks like a secret, so the bucket has only a masked copy."

    def results_outside(self, folder: Path) -> list[str]:
        """What it has written elsewhere, and may be a result."""
        is_outside = self.record and not self.record.path.absolute().is_relative_to(folder)
        return [str(self.record.path)] if self.record and is_outside else []

    def uploaded(self) -> Entries:
        record, address = self.record, self.settings.sync
        if record and address and (state := SyncState.of(record, address)) and not state.has_started_over(record):
            return state.base.files
        return {}

    def count_ranks(self, machine: Machine) -> int:
        settings = self.settings
        ranks = settings.nproc_per_node or self.cluster.processes or max(1, gpus_for(machine, settings.device))
        require_gpu_per_rank(machine, settings.device, ranks)
        return ranks

    def start_ranks(
        self, processes: Processes, cluster: Cluster, start: Start, command: Sequence[str], environ: Mapping[str, str]
    ) -> None:
        options = [f"--nnodes={cluster.nodes}", f"--node_rank={cluster.node}", f"--nproc_per_node={self.ranks}"]
        options += [f"--master_addr={start.address or cluster.address}", f"--master_port={start.port}"]
        options += [f"--listen={start.address}"] if start.address and not cluster.node else []
        options += [f"--rdzv_id={cluster.elastic.id}"] if cluster.elastic else []
        # By default gloo uses the host name's address, and NCCL the first interface but loopback.
        libraries = ("GLOO", "TP", "NCCL") if start.interface == "lo" else ("GLOO", "TP") if start.interface else ()
        defaults = {"TORCH_CPP_LOG_LEVEL": "ERROR"} | {
            f"{each}_SOCKET_IFNAME": str(start.interface) for each in libraries
        }
        processes.start_ranks(options, command, {**defaults, **environ, FIRST_GPU: str(cluster.first_gpu)})


class OwnChild(Child):
    """`work` runs in a forked process. With several ranks, each runs `train` in the environment `rank_variables`."""

    def __init__(self, settings: Settings, record: RunRecord) -> None:
        super().__init__(settings, record)
        self.rank_variables: dict[str, str] = {}
        self._reports = Path(tempfile.gettempdir())
        self._document, self._graphs_failure, self._oom_kills = "", "", 0

    @abstractmethod
    def work(self) -> None: ...

    def start(self, processes: Processes, cluster: Cluster, start: Start) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="kiln-", dir=_memory_folder())
        self._reports, self._oom_kills = Path(self._temporary.name), oom_kills()
        self.heartbeat = self._reports / HEARTBEAT
        self.heartbeat.touch()
        os.utime(self.heartbeat, (0, 0))
        if self.ranks or self.settings.shutdown_when == "ended":
            self.stall_seconds = seconds_of(self.settings.stall_timeout)
        variables = {JOB_ID: command_id() if is_launched() else start.past.job, RESTART_CAUSE: start.past.cause}
        variables |= {CUDA_GRAPHS_FAILURE: self._graphs_failure} if self._graphs_failure else {}
        if self.ranks:
            variables |= {REPORTS: str(self._reports), "PYTHONSAFEPATH": "1"}
            self.start_ranks(
                processes,
                cluster,
                start,
                [sys.executable, "-u", "-m", "kiln", "train"],
                self.rank_variables | variables,
            )
        else:
            processes.fork(lambda: self._work_and_exit(variables))

    def poll(self) -> int:
        return len(reported(self._reports)) if self.ranks else 0

    def outcome_of(self, exit: Exit, cluster: Cluster) -> Outcome:
        with self._temporary:
            outcomes = reported(self._reports)
            with suppress(OSError):
                self._document = (self._reports / DOCUMENT).read_text(encoding="utf-8")
        if exit.silence:
            return self._stalled(exit.silence, cluster)
        if len(outcomes) < max(1, self.ranks):
            outcomes.append(lost_rank(cluster, exit.status) if self.ranks else self._died(exit))
        if (stop := exit.stop) and any(each.calls_for_restart for each in outcomes):
            outcomes.append(replace(stop, cause=f"{stop.cause}, with nothing saved since the last checkpoint"))
        if (outcome := root_cause(outcomes)).ending == Ending.GRAPHS_FAILED:
            self._graphs_failure, self._document = outcome.cause, ""
            return replace(outcome, cause=f"CUDA graphs failed ({outcome.cause}), and are turned off.")
        return outcome

    def end(self, outcome: Outcome) -> None:
        with suppress(OSError):  # the terminal may be gone
            print(self._document, end="", flush=True)
        if outcome.cause:
            print_stderr(outcome)

    def _stalled(self, silence: float, cluster: Cluster) -> Outcome:
        if self.settings.shutdown_when == "ended":
            return stalled("the run", silence, Ending.FAILED)
        cause = f"no rank on node {cluster.node} has made progress for {silence:.0f} s"
        return Outcome(Ending.CRASHED, cause=f"{cause}; if they are only slow, raise --stall-timeout.")

    def _died(self, exit: Exit) -> Outcome:
        """It could not report: the kernel has killed it, or a task has ended the process."""
        if not exit.status:
            return Outcome(Ending.DONE, 0) if exit.status == 0 else Outcome(Ending.KILLED, 128 + signal.SIGKILL)
        failure = failure_of("the run", exit.status, "", has_oom_kill=oom_kills() > self._oom_kills)
        fix = failure.fix or "run the same command to resume from the last checkpoint."
        return Outcome(Ending.KILLED if exit.died_of_signal else Ending.FAILED, exit.status, failure.cause, fix)

    def _work_and_exit(self, variables: dict[str, str]) -> NoReturn:
        status = 1
        try:
            os.environ.update(variables)
            report_to(self._reports)
            for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
                finalizer.atexit = False  # the parent's temporary folders outlive this process
            try:
                with StopSignal().listening():
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
                    self.work()
                outcome = Outcome(Ending.DONE, 0)
            except SystemExit as exit:  # a task's own
                code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
                outcome = Outcome(
                    Ending.FAILED if code else Ending.DONE, code, exit.code if isinstance(exit.code, str) else ""
                )
            except BaseException as error:
                outcome = Outcome.of(error)
            status = outcome.status
            drop_lost_output()
            report(outcome)
            if outcome.status:
                exit_soon(status)
        finally:
            # Runs a task's exit handlers and closes its files, without unwinding the supervisor's stack.
            ctypes.pythonapi.Py_Exit(status)
            os._exit(status)


def stalled(name: str, silence: float, ending: Ending) -> Outcome:
    cause = f"{name} has stalled: it made no progress for {silence:.0f} s, and was stopped."
    return Outcome(ending, 1, cause, "run it again; if it was only slow, raise --stall-timeout.", has_stalled=True)


def lost_rank(cluster: Cluster, status: int | None) -> Outcome:
    place = f"a rank on node {cluster.node}"
    if status is None:
        return Outcome(Ending.LOST_PEER, cause=f"{place} did not exit with the others.")
    how = f"was killed by {signal.Signals(status - 128).name}" if 128 < status < 160 else f"exited with status {status}"
    return Outcome(Ending.CRASHED, cause=f"{place} {how}.")


def _memory_folder() -> str | None:
    """So that a full disk does not hide how the run has ended."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2**30 else None
