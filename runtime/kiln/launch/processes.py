"""The processes of an attempt: starts them, passes signals on, and tells one that hangs from one that is slow."""

import ctypes
import os
import re
import secrets
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from kiln.errors import InputError
from kiln.launch.rank import COMMAND_ID
from kiln.signals import IGNORED_AT_START, STOP_SIGNALS, handling, is_ignored, shell_status

TRIAL, _PARENT = "KILN_TRIAL", "KILN_PARENT"
_PR_SET_PDEATHSIG = 1
_PASSED_ON = (*STOP_SIGNALS, signal.SIGUSR2, signal.SIGQUIT)
_ECHO_SECONDS = 0.5
"""One signal may arrive again from each parent that passes it on."""
_SECONDS_FOR_THE_GUARD = 0.1

_BUSY_BYTES_PER_SECOND = 20_000
"""Ten times what idle helper processes read."""
_BUSY_SHARE_OF_A_CPU = 0.05


class Processes:
    """The child stays in this process's group, so the terminal's input, Ctrl-C and Ctrl-Z reach it directly."""

    def __init__(self) -> None:
        self._mark, self._pid, self._is_torchrun = secrets.token_hex(8), 0, False
        self._returncode: int | None = 0
        self._received: list[int] = []
        self._received_at: dict[int, float] = {}
        self._signals: list[tuple[int, bool]] = []
        """Each with whether it went to the whole process group."""
        self._delivered: dict[int, int] = {}
        guard = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py")), self._mark]
        guard += [str(int(number)) for number in _PASSED_ON]
        self._guard = subprocess.Popen(guard, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._read_guard_signals(10)  # once it listens

    @property
    def status(self) -> int | None:
        """As a shell would give it. Under torchrun, of the rank that failed first."""
        if self._returncode is None and (found := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._returncode = os.waitstatus_to_exitcode(found[1])
        return None if self._returncode is None else shell_status(self._returncode)

    @property
    def died_of_signal(self) -> bool:
        return (self._returncode or 0) < 0

    def marked(self, environ: Mapping[str, str]) -> dict[str, str]:
        """For a user's command, whose processes are then found even when they have lost their parent."""
        return {**environ, COMMAND_ID: f"{environ.get(COMMAND_ID, '')} {self._mark}".strip()}

    def start(self, argv: Sequence[str], environ: Mapping[str, str], *, is_torchrun: bool = False) -> None:
        """Descriptors that the caller has passed, as with <(…), are the command's."""
        # On a signal to its group, torchrun would kill the ranks after 30 s. conda's Python cannot spawn with setsid.
        group: dict[str, Any] = {"setpgroup": 0} if is_torchrun else {}
        try:
            ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
            pid = os.posix_spawnp(argv[0], list(argv), environ, setsigdef=ignored_by_python, **group)
        except OSError as error:
            raise not_runnable(argv, error) from None
        self._started(pid, is_torchrun=is_torchrun)

    def start_ranks(self, options: Sequence[str], command: Sequence[str], environ: Mapping[str, str]) -> None:
        variables = {name: text for name, text in environ.items() if not name.startswith("PET_")}  # torchrun's options
        argv = [sys.executable, "-m", "kiln.launch.torchrun", *options, "--", *command]
        self.start(argv, variables | {_PARENT: str(os.getpid())}, is_torchrun=True)

    def fork(self, work: Callable[[], NoReturn]) -> None:
        """Saves a second start of Python. `work` must unblock the stop signals once it listens."""
        sys.stdout.flush()
        sys.stderr.flush()
        parent, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if not (pid := os.fork()):
            assert self._guard.stdin
            self._guard.stdin.close()
            for number in set(_PASSED_ON) - set(STOP_SIGNALS) - IGNORED_AT_START:
                signal.signal(number, signal.SIG_DFL)
            end_with_parent(parent)
            work()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._started(pid, is_torchrun=False)

    def wait(self, seconds: float) -> None:
        """Returns early when the child exits."""
        deadline, was_running = time.monotonic() + seconds, self.status is None
        while time.monotonic() < deadline and was_running == (self.status is None):
            time.sleep(seconds / 5)

    def note_signal(self, number: int, frame: object) -> None:
        if time.monotonic() - self._received_at.get(number, -_ECHO_SECONDS) > _ECHO_SECONDS:
            self._received.append(number)
            self._received_at[number] = time.monotonic()

    def take_stop_signals(self) -> list[int]:
        """Those received since the last call. One that the guard got too has reached the child already."""
        received, self._received = self._received, []
        time.sleep(_SECONDS_FOR_THE_GUARD if received else 0)
        heard = self._read_guard_signals(0) if received else b""
        self._signals += [(number, number in heard) for number in received]
        return [number for number in received if number in STOP_SIGNALS]

    def send(self, number: int) -> None:
        self._signals.append((number, False))

    def deliver_signals(self) -> bool:
        """Call it often, since a rank may start late. False if signals wait, and no rank has started."""
        if not self._signals:
            return True
        if self.status is not None:  # a shell or a launcher often dies of a signal without passing it on
            members = {process.pid: process for process in self.members()}
            receivers = [pid for pid, process in members.items() if process.info["ppid"] not in members]
        else:
            receivers = ranks_of(self._pid) if self._is_torchrun else [self._pid]
        for pid in receivers:
            first = self._delivered.get(pid, 0 if self.status is None else len(self._signals) - 1)
            self._delivered[pid] = len(self._signals)
            for number, was_to_group in self._signals[first:]:
                with suppress(ProcessLookupError, PermissionError):
                    if self.status is not None and is_ignored(number, pid):  # as a background job does with Ctrl-C
                        os.kill(pid, signal.SIGTERM)
                    elif not (was_to_group and os.getpgid(pid) == os.getpgrp()):
                        os.kill(pid, number)
        return bool(self._delivered) or self.status is not None

    def members(self) -> list[psutil.Process]:
        """The child, those that have inherited its mark, and their descendants."""
        processes = list(psutil.process_iter(["ppid", "name", "environ", "status"]))
        found = {self._pid} if self.status is None else set()
        found |= {each.pid for each in processes if self._mark in (each.info["environ"] or {}).get(COMMAND_ID, "")}
        while more := {each.pid for each in processes if each.info["ppid"] in found} - found:
            found |= more
        return [each for each in processes if each.pid in found and each.info["status"] != psutil.STATUS_ZOMBIE]

    def kill(self) -> None:
        deadline = time.monotonic() + 5  # a process that hangs inside a driver outlives SIGKILL
        while ((members := self.members()) or self.status is None) and time.monotonic() < deadline:
            for process in members:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)

    def close(self) -> None:
        with self._guard:
            self._guard.kill()

    def _started(self, pid: int, *, is_torchrun: bool) -> None:
        self._read_guard_signals(0)  # those signals came too early to reach this child
        self._pid, self._returncode, self._is_torchrun, self._signals, self._delivered = pid, None, is_torchrun, [], {}

    def _read_guard_signals(self, seconds: float) -> bytes:
        assert self._guard.stdout
        return self._guard.stdout.read(256) if select.select([self._guard.stdout], [], [], seconds)[0] else b""


@contextmanager
def supervised_processes(*, ignored: set[signal.Signals]) -> Iterator[Processes]:
    """A command inherits the signals that are `ignored`."""
    processes = Processes()
    try:
        with handling(set(_PASSED_ON) - ignored, processes.note_signal), handling(ignored, signal.SIG_IGN):
            yield processes
    except BaseException:
        processes.kill()
        raise
    finally:
        processes.close()


def not_runnable(argv: Sequence[str], error: OSError) -> InputError:
    fix = "check that it is executable and starts with a valid #! line."
    return InputError(f"cannot run {argv[0]}: {error.strerror}.", fix)


def ranks_of(torchrun: int) -> list[int]:
    """torchrun makes each rank a process group leader, and none of its other children."""
    with suppress(psutil.Error, ProcessLookupError):
        return [child.pid for child in psutil.Process(torchrun).children() if os.getpgid(child.pid) == child.pid]
    return []


def child_variables() -> dict[str, str]:
    """For a module of this package that calls `die_with_parent`."""
    return {_PARENT: str(os.getpid()), "PYTHONSAFEPATH": "1"}


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """An orphan would hold its GPU and the run folder's lock. Children of this process can call this in turn."""
    end_with_parent(int(os.environ.get(_PARENT) or 0), number)
    os.environ[_PARENT] = str(os.getpid())


def end_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


class HangDetector:
    """Until the first batch, I/O counts as progress: the run may be copying, indexing or compiling.

    A user's command has no heartbeat file. For it, I/O counts throughout, and so does any output at all. Computing
    does not, since a rank that waits for a lost one spins. With `counts_cpu` it does, and a trickle of output does not.
    """

    def __init__(
        self, processes: Callable[[], list[psutil.Process]], heartbeat: Path | None, *, counts_cpu: bool = False
    ) -> None:
        self._processes, self._heartbeat, self._counts_cpu = processes, heartbeat, counts_cpu
        self._beat, self._alive_at = 0, time.monotonic()
        self._last = time.monotonic(), 0, 0.0

    def silence(self) -> float:
        """Seconds since the last sign of progress. The heartbeat file starts with an mtime of 0."""
        try:
            beat = self._heartbeat.stat().st_mtime_ns if self._heartbeat else 0
        except OSError:  # a temp-file cleaner deleted it, which must not stop a healthy run
            return 0
        is_busy, now = False, time.monotonic()
        if not beat:
            processes, read, written, cpu = self._processes(), 0, 0, 0.0
            for process in processes:
                with suppress(psutil.Error):
                    io, cpu = process.io_counters(), cpu + sum(process.cpu_times()[:4])
                    read, written = read + io.read_chars, written + io.write_chars
            (then, moved, cpu_before), self._last = self._last, (now, read + written, cpu)
            is_busy = abs(read + written - moved) > _BUSY_BYTES_PER_SECOND * (now - then) or _waits_for_lock(processes)
            is_busy |= self._counts_cpu and cpu - cpu_before > _BUSY_SHARE_OF_A_CPU * (now - then)
            beat = 0 if self._heartbeat or self._counts_cpu else written
        if is_busy or beat != self._beat:
            self._beat, self._alive_at = beat, now
        return now - self._alive_at


def _waits_for_lock(processes: list[psutil.Process]) -> bool:
    """Another run is copying or indexing the same data."""
    with suppress(OSError):
        waiting = re.findall(r"-> FLOCK +\w+ +\w+ +(\d+)", Path("/proc/locks").read_text())
        return any(str(process.pid) in waiting for process in processes)
    return False
