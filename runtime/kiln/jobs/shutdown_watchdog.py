"""--shutdown-when: a small parent process that outlives the run, however it ends, and then powers the machine off."""

import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from kiln.errors import InputError, KilnError, print_stderr
from kiln.jobs.liveness import is_alive
from kiln.jobs.notify import Notifier
from kiln.jobs.power_off import ShutdownLock, power_command
from kiln.jobs.sync.push import Taken, cause_of
from kiln.jobs.sync.uploader import pusher_for
from kiln.launch.hang_detection import HangDetector, new_heartbeat_file, process_tree
from kiln.launch.outcome import is_supervised
from kiln.launch.processes import end_with_parent
from kiln.launch.rank import is_launched
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings
from kiln.settings.address import Address
from kiln.settings.value_types import seconds_of
from kiln.storage.bucket import Bucket
from kiln.system.checks.finding import Finding
from kiln.utils.heartbeat import HEARTBEAT
from kiln.utils.signals import STOP_SIGNALS, shell_status

_SECONDS_TO_SAVE = _SECONDS_TO_CANCEL = _STARTUP_SECONDS = 60
_SECONDS_TO_NOTIFY = 3
_SECONDS_BETWEEN_UPLOADS = 10
_SECONDS_BETWEEN_ALARMS = 1800
_SI_KERNEL = 0x80


def has_terminal() -> bool:
    """True even if the output is redirected. Call it before detaching."""
    with suppress(OSError), Path("/dev/tty").open("rb"):
        return True
    return os.isatty(2)


def start_watchdog(
    settings: Settings, out: Path | None, *, is_attended: bool, uploads: bool = True, watches: bool = True
) -> None:
    """Returns in the process that does the work. Call it before any thread is started. A script has no `out`."""
    if not settings.shutdown_when or settings.dry_run or is_supervised():
        return
    if is_launched():
        fix = "let train start the ranks, or run your own shutdown command after torchrun."
        raise InputError("--shutdown-when cannot be used under your own torchrun.", fix)
    lock = ShutdownLock(power_command(settings.shutdown_command))
    os.environ[HEARTBEAT] = str(new_heartbeat_file())
    sys.stdout.flush()
    sys.stderr.flush()
    parent = os.getpid()
    # Block signals until the parent and the child have their handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if not (pid := os.fork()):
        lock.release()
        end_with_parent(parent)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return
    patience = seconds_of(settings.stall_timeout) if watches and settings.shutdown_when == "ended" else math.inf
    _Watchdog(settings, out, pid, lock, is_attended=is_attended, uploads=uploads, patience=patience).run()


class _Watchdog:
    def __init__(
        self,
        settings: Settings,
        out: Path | None,
        pid: int,
        lock: ShutdownLock,
        *,
        is_attended: bool,
        uploads: bool,
        patience: float,
    ) -> None:
        self._when, self._out, self._pid, self._lock = settings.shutdown_when, out, pid, lock
        self._sync = settings.sync if uploads else None
        self._patience, self._webhook = patience, settings.notify
        self._is_attended, self._began = is_attended, time.time()
        self._is_cancelled = self._has_stalled = False

    def run(self) -> NoReturn:
        for number in STOP_SIGNALS:
            signal.signal(number, self._pass_on)
        code = self._wait()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a dropped connection must not prevent the shutdown
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        status, is_only_unsent = 1 if self._has_stalled else shell_status(code), False
        with suppress(OSError):
            is_only_unsent = status == 1 and bool(Path(os.environ[HEARTBEAT]).read_text())
            Path(os.environ[HEARTBEAT]).unlink()
        try:
            for number in set(STOP_SIGNALS) - {signal.SIGHUP}:
                signal.signal(number, signal.default_int_handler)
            if reason := self._reason_to_stay_on(0 if is_only_unsent else status):
                print_stderr(f"the machine stays on: {reason}")
            else:
                time.sleep(_SECONDS_TO_NOTIFY if code < 0 else 0)
                if self._out and self._sync:
                    _upload(RunFolder(self._out), self._sync, self._webhook)
                status = 0 if is_only_unsent else status
                self._power_off()
        except KeyboardInterrupt:
            print_stderr("the machine stays on")
        except KilnError as error:
            print_stderr(error)
            status = status or 1
        os._exit(status)

    def _pass_on(self, number: int, frame: object) -> None:
        self._is_cancelled |= number == signal.SIGINT
        with suppress(ProcessLookupError):
            os.kill(self._pid, number)

    def _wait(self) -> int:
        watch, looked = HangDetector(self._pid, Path(os.environ[HEARTBEAT]) if self._out else None), 0.0
        while (code := self._poll()) is None:
            if math.isfinite(self._patience) and time.monotonic() - looked > min(5, self._patience / 5):
                looked = time.monotonic()
                if (silence := watch.silence()) > self._patience:
                    return self._end_stalled(silence)
        return code

    def _poll(self) -> int | None:
        """Forwards pending signals, and returns the run's exit code if it has exited."""
        time.sleep(0.1)  # not in sigtimedwait, which returns garbage if Ctrl-Z suspends it past its timeout
        while heard := signal.sigtimedwait(STOP_SIGNALS, 0):
            if (
                heard.si_code == _SI_KERNEL and heard.si_signo == signal.SIGINT
            ):  # a terminal's Ctrl-C, which the run has received too
                self._is_cancelled = True
            else:
                self._pass_on(heard.si_signo, None)
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def _end_stalled(self, silence: float) -> int:
        cause = f"the run has stalled: it has made no progress for {silence:.0f} s, and is being stopped."
        print_stderr(Finding("stall", "error", cause, "run it again; if it was only slow, raise --stall-timeout."))
        self._has_stalled, tree = True, process_tree(self._pid)
        os.kill(self._pid, signal.SIGTERM)
        deadline = time.monotonic() + min(_SECONDS_TO_SAVE, self._patience)
        while (code := self._poll()) is None and time.monotonic() < deadline:
            pass
        # Also kill leftover children, which may hold a GPU.
        for member in {*tree[1:], *(process_tree(self._pid) if code is None else ())}:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(member, signal.SIGKILL)
        time.sleep(1)  # and no longer: a process that hangs inside a driver outlives SIGKILL
        return -signal.SIGKILL if code is None else code

    def _reason_to_stay_on(self, status: int) -> str | None:
        if self._is_cancelled or status == 128 + signal.SIGINT:
            return "the run was stopped with Ctrl-C"
        if self._is_taken_over():
            return f"another command is running in {self._out}"
        if status and self._when == "done":
            return "the run did not finish; use --shutdown-when ended to power off in that case too"
        if status in (1, 2, 3) and self._is_attended and time.time() - self._began < _STARTUP_SECONDS:
            return "the run failed at startup, and you are at its terminal"
        return None

    def _is_taken_over(self) -> bool:
        return bool(self._out and not self._has_stalled and is_alive(self._out))

    def _power_off(self) -> None:
        if os.isatty(0) or os.isatty(2):
            print_stderr(f"the machine powers off in {_SECONDS_TO_CANCEL} s; Ctrl-C keeps it on")
            time.sleep(_SECONDS_TO_CANCEL)
        if self._is_taken_over():
            print_stderr(f"the machine stays on: another command is running in {self._out}")
        elif self._lock.is_last():
            print_stderr("powering off")
            self._lock.power_off()
        else:
            print_stderr("the machine stays on for another run, which will power it off")


def _upload(folder: RunFolder, address: Address, webhook: str | None) -> None:
    """Retries until it succeeds: the run may have died before its last upload."""
    told_at = -math.inf
    while True:
        try:
            pusher_for(folder, Bucket(address))(True)  # a new client, to pick up credentials fixed in ~/.aws
            return
        except Taken:
            raise
        except (KilnError, OSError) as error:
            if time.monotonic() - told_at > _SECONDS_BETWEEN_ALARMS:
                told_at = time.monotonic()
                cause = f"THE MACHINE IS STILL ON AND BILLING until the upload succeeds: {cause_of(error, address)}"
                fix = "fix that; or power off yourself, keep this machine's disk, and later run the same command."
                print_stderr(Finding("sync", "error", cause, fix))
                Notifier(webhook, folder.path).ended("failed", f"{cause} Fix: {fix}")
            time.sleep(_SECONDS_BETWEEN_UPLOADS)
