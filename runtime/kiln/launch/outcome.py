"""How a process, a node or a whole attempt ended, and how `train`'s own processes tell their supervisor."""

import atexit
import errno
import json
import os
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path

from kiln.errors import CudaGraphsFailed, KilnError, MemoryRanOut, PeerLost
from kiln.signals import Stopped
from kiln.utils.atomic import atomic_write

REPORTS = "KILN_REPORTS"
"""The variable that names the folder in which ranks report. torchrun would turn every exit status into 1."""
STUDY_HEARTBEAT = "KILN_STUDY_HEARTBEAT"
"""A study makes progress when one of its trials does."""
DOCUMENT, HEARTBEAT = "document", "heartbeat"
_SECONDS_BETWEEN_BEATS, _SECONDS_TO_EXIT = 0.5, 2
_reports, _last_beat = os.environ.get(REPORTS), 0.0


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
