"""The processes of a command: starts them, passes signals on once, and leaves none behind."""

import os
import secrets
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln.jobs.command.command_line import not_runnable
from kiln.launch.processes import process_table
from kiln.rundir.folder import COMMAND_ID
from kiln.utils.signals import STOP_SIGNALS, is_ignored, shell_status

_PASSED_ON = (*STOP_SIGNALS, signal.SIGUSR2, signal.SIGQUIT)
_ECHO_SECONDS = 0.5
"""One signal may arrive again from each parent that passes it on."""
_SECONDS_FOR_THE_GUARD = 0.1


class Processes:
    """They stay in this process's group, so the terminal's input, Ctrl-C and Ctrl-Z reach them directly."""

    def __init__(self) -> None:
        self._mark = secrets.token_hex(8)
        self._child: subprocess.Popen[bytes] | None = None
        self._received: list[int] = []
        self._received_at: dict[int, float] = {}
        self._told: set[int] = set()
        self._last_signal, self._was_to_group = 0, False
        guard = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py")), f"{COMMAND_ID}={self._mark}"]
        guard += [str(int(number)) for number in _PASSED_ON]
        self._guard = subprocess.Popen(guard, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._heard_by_guard(10)  # once it listens

    @property
    def pid(self) -> int:
        assert self._child
        return self._child.pid

    @property
    def status(self) -> int | None:
        assert self._child
        return None if (code := self._child.poll()) is None else shell_status(code)

    @property
    def died_of_signal(self) -> bool:
        return bool(self._child and (self._child.returncode or 0) < 0)

    def start(self, argv: list[str], environ: Mapping[str, str]) -> None:
        self._told, self._last_signal = set(), 0
        try:
            # Descriptors that the caller has passed, as with <(…), are the command's.
            self._child = subprocess.Popen(argv, env={**environ, COMMAND_ID: self._mark}, close_fds=False)
        except OSError as error:
            raise not_runnable(argv, error) from None

    def note_signal(self, number: int, frame: object) -> None:
        if time.monotonic() - self._received_at.get(number, -_ECHO_SECONDS) > _ECHO_SECONDS:
            self._received.append(number)
            self._received_at[number] = time.monotonic()

    def pass_signals_on(self) -> list[int]:
        """Returns those received since the last call. One that the guard got too has reached the command already."""
        received, self._received = self._received, []
        time.sleep(_SECONDS_FOR_THE_GUARD if received else 0)
        heard = self._heard_by_guard(0) if received else b""
        for number in received:
            self.send(number, was_to_group=number in heard)
        return received

    def send(self, number: int, *, was_to_group: bool = False) -> None:
        if self._child:
            if number in STOP_SIGNALS:
                self._last_signal, self._was_to_group, self._told = number, was_to_group, set()
            if self.status is None and not (was_to_group and _is_in_group(self.pid)):
                self._child.send_signal(number)

    def signal_orphans(self) -> bool:
        """A shell or a launcher often dies of a signal without passing it on. False once no process is left."""
        members = self.members()
        for pid, parent, _ in process_table():
            if pid in members and parent not in members and pid not in self._told and self._last_signal:
                self._told.add(pid)
                if is_ignored(self._last_signal, pid):  # as a shell's background jobs do with Ctrl-C
                    _signal([pid], signal.SIGTERM)
                elif not (self._was_to_group and _is_in_group(pid)):
                    _signal([pid], self._last_signal)
        return bool(members)

    def members(self) -> set[int]:
        """Those that have inherited the command's environment, and their descendants."""
        table, mark = process_table(), f"{COMMAND_ID}={self._mark}".encode()
        found = [self.pid] if self.status is None else []
        for pid, _, _ in table:
            with suppress(OSError):
                found += [pid] * (mark in Path(f"/proc/{pid}/environ").read_bytes() and pid not in found)
        for member in found:
            found += [pid for pid, parent, _ in table if parent == member and pid not in found]
        return set(found)

    def kill(self) -> None:
        deadline = time.monotonic() + 5  # a process that hangs inside a driver outlives SIGKILL
        while self._child and (members := self.members()) and time.monotonic() < deadline:
            _signal(members, signal.SIGKILL)
            time.sleep(0.05)

    def close(self) -> None:
        with self._guard:
            self._guard.kill()

    def _heard_by_guard(self, seconds: float) -> bytes:
        assert self._guard.stdout
        return self._guard.stdout.read(256) if select.select([self._guard.stdout], [], [], seconds)[0] else b""


@contextmanager
def command_processes() -> Iterator[Processes]:
    processes = Processes()
    # A signal that is ignored stays so, and the command inherits that.
    heard = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, processes.note_signal) for number in heard}
    try:
        yield processes
    except BaseException:
        processes.kill()
        raise
    finally:
        processes.close()
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_group(pid: int) -> bool:
    with suppress(OSError):
        return os.getpgid(pid) == os.getpgrp()
    return False


def _signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
