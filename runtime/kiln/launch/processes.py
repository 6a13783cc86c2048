"""Starts torchrun, signals its ranks, and ensures that none of them outlives its parent."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kiln.utils.signals import shell_status

_PARENT = "KILN_PARENT"
TRIAL = "KILN_TRIAL"
_PR_SET_PDEATHSIG = 1


class Torchrun:
    def __init__(self, options: Sequence[str], command: Sequence[str], environ: Mapping[str, str]) -> None:
        # torchrun takes PET_* as its own options.
        variables = {name: text for name, text in environ.items() if not name.startswith("PET_")}
        # In its own session: on a signal to the process group, torchrun would kill the ranks after 30 s.
        self._process = subprocess.Popen(
            [sys.executable, "-m", "kiln.launch.torchrun", *options, "--", *command],
            env=variables | {_PARENT: str(os.getpid())},
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._told: dict[int, int] = {}

    @property
    def status(self) -> int | None:
        """Of the rank that failed first, as a shell would give it."""
        status = self._process.poll()
        return None if status is None else shell_status(status)

    def pass_on(self, signals: Sequence[int]) -> bool:
        """Sends each rank the signals that it has not had yet. False if no rank has started."""
        for rank in self._ranks():
            for number in signals[self._told.get(rank, 0) :]:
                with suppress(ProcessLookupError):
                    os.kill(rank, number)
            self._told[rank] = len(signals)
        return bool(self._told)

    def kill(self) -> None:
        _kill(self._ranks())
        self._process.kill()
        self._process.wait()

    def _ranks(self) -> list[int]:
        return _ranks_of(self._process.pid) if self.status is None else []


def _ranks_of(torchrun: int) -> list[int]:
    """torchrun makes each rank a process group leader, and none of its other children."""
    return [pid for pid, parent, group in process_table() if parent == torchrun and group == pid]


def _kill(ranks: list[int]) -> None:
    for rank in ranks:
        with suppress(ProcessLookupError):
            os.killpg(rank, signal.SIGKILL)  # with its data loader workers


def kill_ranks_with_parent() -> None:
    """Kills the ranks when torchrun's parent dies. A user's script does not call `die_with_parent` itself."""

    def end(number: int, frame: object) -> None:
        _kill(_ranks_of(os.getpid()))
        os._exit(1)

    signal.signal(signal.SIGUSR2, end)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGUSR2)


def process_table() -> list[tuple[int, int, int]]:
    """Each process's id, parent and group."""
    table = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):  # it has exited meanwhile
            _, parent, group, *_ = path.read_bytes().rpartition(b")")[2].split()
            table.append((int(path.parent.name), int(parent), int(group)))
    return table


def child_variables() -> dict[str, str]:
    """For a module of this package that calls `die_with_parent`."""
    return {_PARENT: str(os.getpid()), "PYTHONSAFEPATH": "1"}


def trial_variables() -> dict[str, str]:
    """For a `train` that must not outlive this process."""
    return {TRIAL: "1", **child_variables()}


def die_with_parent() -> None:
    """An orphan would hold its GPU and the run folder's lock. Children of this process can call this in turn."""
    end_with_parent(int(os.environ.get(_PARENT) or 0))
    os.environ[_PARENT] = str(os.getpid())


def end_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)
