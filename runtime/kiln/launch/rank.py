"""This process's rank and role in a job, and how a process, a node or a whole attempt ended."""

import atexit
import errno
import json
import os
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from enum import IntEnum
from pathlib import Path

from kiln.errors import CudaGraphsFailed, InputError, KilnError, MemoryRanOut, PeerLost
from kiln.files import atomic_write
from kiln.signals import Stopped
from kiln.system.machine import Machine

REPORTS = "KILN_REPORTS"
"""The variable that names the folder in which ranks report. torchrun would turn every exit status into 1."""
STUDY_HEARTBEAT = "KILN_STUDY_HEARTBEAT"
"""A study makes progress when one of its trials does."""
DOCUMENT, HEARTBEAT = "document", "heartbeat"
_SECONDS_BETWEEN_BEATS, _SECONDS_TO_EXIT = 0.5, 2
_reports, _last_beat = os.environ.get(REPORTS), 0.0

STARTED_AT = "KILN_STARTED_AT"
RESTART_CAUSE = "KILN_RESTART_CAUSE"
CUDA_GRAPHS_FAILURE = "KILN_CUDA_GRAPHS_FAILURE"
JOB_ID = "KILN_JOB_ID"
COMMAND_ID = "KILN_COMMAND_ID"
"""Marks the processes of a user's command."""
FIRST_GPU = "KILN_FIRST_CARD"
OMP_UNSET = "KILN_OMP_UNSET"
"""Tells the ranks that their OMP_NUM_THREADS is torchrun's default, and not the user's."""
SWITCHES, TUNING, LAST_STEP = "KILN_SWITCHES", "KILN_TUNING", "KILN_LAST_STEP"
"""For the hooks in a user's script: what is on, the settings to tune it by, and the run's last step so far."""


class ScriptHooks(threading.local):
    """The hooks in a user's script must not take our own steps and batches for the script's."""

    has_failed = False
    """On the class, for every thread."""
    _is_paused = False

    @property
    def are_on(self) -> bool:
        return not (self._is_paused or self.has_failed)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before


script_hooks = ScriptHooks()


class Ending(IntEnum):
    """Among several outcomes, the highest is the root cause; the lower ones follow from it."""

    STOPPED = 1
    LOST_PEER = 2
    CRASHED = 3
    RESIZED = 4
    """A node has joined an elastic job, or is leaving it."""
    OUT_OF_MEMORY = 5
    GRAPHS_FAILED = 6
    SIGNALLED = 7
    KILLED = 8
    FAILED = 9
    DONE = 10


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    status: int = 1
    cause: str = ""
    fix: str = ""
    has_stalled: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Outcome":
        if isinstance(error, Stopped):
            return cls(Ending.STOPPED, error.exit_status, str(error))
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"the disk is full: cannot write {error.filename or 'a file'}."
            error = KilnError(cause, "free some space, or point --out and --cache at a larger disk.")
        if not isinstance(error, KilnError):
            return cls(Ending.FAILED, cause="".join(traceback.format_exception(error)).rstrip())
        if isinstance(error, CudaGraphsFailed):
            return cls(Ending.GRAPHS_FAILED, cause=error.reason)
        endings = {MemoryRanOut: Ending.OUT_OF_MEMORY, PeerLost: Ending.LOST_PEER}
        return cls(endings.get(type(error), Ending.FAILED), error.exit_status, error.cause, error.fix)

    @property
    def calls_for_restart(self) -> bool:
        return Ending.LOST_PEER <= self.ending <= Ending.GRAPHS_FAILED

    @property
    def state(self) -> str:
        if self.ending in (Ending.STOPPED, Ending.SIGNALLED):
            return "stopped"
        return "killed" if self.ending == Ending.KILLED else "failed" if self.status else "done"

    def __str__(self) -> str:
        return str(KilnError(self.cause, self.fix)) if self.fix else self.cause


def root_cause(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: outcome.ending)


def report_to(folder: Path) -> None:
    """In a forked child. Unlike the variable, this does not reach a `kiln` that a task runs."""
    global _reports
    _reports = str(folder)


def is_supervised() -> bool:
    return bool(_reports)


def report(outcome: Outcome) -> None:
    _write(f"{os.getpid()}.json", json.dumps(asdict(outcome)))


def reported(folder: Path) -> list[Outcome]:
    return [Outcome(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))]


def report_document(text: str) -> None:
    """The --json output. The supervisor prints it once, however often its child restarts."""
    _write(DOCUMENT, text)


def heartbeat() -> None:
    global _last_beat
    if _reports and (now := time.monotonic()) - _last_beat > _SECONDS_BETWEEN_BEATS:
        _last_beat = now
        for path in filter(None, (heartbeat_file(), os.environ.get(STUDY_HEARTBEAT))):
            with suppress(OSError):
                os.utime(path)


def heartbeat_file() -> str:
    return f"{_reports}/{HEARTBEAT}" if _reports else ""


def exit_soon(status: int) -> None:
    """All is saved by now, but Python would wait for the libraries' threads to finish downloading or compiling."""
    exiting, joined = threading.Event(), threading.Event()

    def watch() -> None:
        if exiting.wait() and not joined.wait(_SECONDS_TO_EXIT):
            os._exit(status)

    threading.Thread(target=watch, daemon=True).start()
    # Unlike atexit's, this hook runs before the threads are joined. A task's own exit handlers keep their time.
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
    atexit.register(joined.set)


def _write(name: str, text: str) -> None:
    with atomic_write(Path(_reports or "", name)) as partial:
        partial.write_text(text, encoding="utf-8")


def is_launched() -> bool:
    """Whether torchrun or another launcher started this process."""
    return bool(os.environ.get("LOCAL_RANK"))


def is_main_process(node: int) -> bool:
    """True in one process per job: node 0's command, or rank 0 of the user's own torchrun."""
    return not node and not is_supervised() and (not is_launched() or os.environ.get("RANK", "0") == "0")


def world_size() -> int:
    return _number("WORLD_SIZE", 1) if is_launched() else 1


def local_ranks() -> int:
    return _number("LOCAL_WORLD_SIZE", 1) if is_launched() else 1


def started_at() -> float:
    """When the command began, for its time limit."""
    return float(os.environ.get(STARTED_AT) or time.time())


def restart_cause() -> str | None:
    return os.environ.get(RESTART_CAUSE)


def command_id() -> str:
    """The same across all restarts of one command."""
    return os.environ.get("SLURM_JOB_ID") or os.environ.get(JOB_ID) or str(os.getppid())


def is_restart() -> bool:
    return bool(restart_cause() or _number("TORCHELASTIC_RESTART_COUNT", 0) or _number("SLURM_RESTART_COUNT", 0))


def share_of_machine(machine: Machine, device: str) -> Machine:
    if not is_launched():
        return machine
    count = local_ranks()
    require_gpu_per_rank(machine, device, count)
    return replace(
        machine,
        cpus=machine.cpus / count,
        memory_bytes=machine.memory_bytes // count,
        shm_bytes=machine.shm_bytes // count,
        omp_threads=None if os.environ.get(OMP_UNSET) else machine.omp_threads,
        ranks=world_size(),
        device_index=(_number(FIRST_GPU, 0) + _number("LOCAL_RANK", 0)) % max(1, len(machine.gpus)),
    )


def gpus_for(machine: Machine, device: str) -> int:
    return 0 if device == "cpu" else 1 if ":" in device else len(machine.gpus)


def require_gpu_per_rank(machine: Machine, device: str, ranks: int) -> None:
    if 0 < (gpus := gpus_for(machine, device)) < ranks:
        cause = f"{ranks} ranks need a GPU each, but --device {device} provides {gpus}."
        raise InputError(cause, "lower --nproc-per-node to one rank per GPU, or use --device cpu.")


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
