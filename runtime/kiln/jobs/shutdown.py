"""After a job: --notify posts its result, and --shutdown-when powers off once that is safe. Imports no torch."""

import hashlib
import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from kiln.console import first_few
from kiln.errors import Finding, InputError, KilnError, print_stderr
from kiln.files import lock_file, unlock_file
from kiln.jobs.child import Child
from kiln.jobs.logs import remote_job
from kiln.launch.rank import Outcome, is_launched
from kiln.observe.events import to_json_text
from kiln.observe.terminal import closing_lines
from kiln.run_files import SUMMARY, without_data
from kiln.rundir.folder import RunFolder, is_alive
from kiln.rundir.records import RunRecord
from kiln.settings import Settings
from kiln.settings.value_types import seconds_of
from kiln.signals import STOP_SIGNALS, Stopped, handling
from kiln.sync.push import SyncConflictError
from kiln.sync.session import SyncProcess
from kiln.system import isolation
from kiln.system.environment import find_platform, is_remote

_SECONDS_TO_WAIT = 5

_AUTODL = "/usr/bin/shutdown"
_SECONDS_TO_CANCEL = _STARTUP_SECONDS = 60
_SECONDS_BETWEEN_UPLOADS, _SECONDS_BETWEEN_ALARMS = 10, 1800
_SECONDS_TO_LOG, _SECONDS_TO_ATTACH = 0.2, 30
_MARK_BYTES = 32


class Notifier:
    """Posts only the first result that it is given. Without a URL it does nothing."""

    def __init__(self, url: str | None, out: Path) -> None:
        self._out = out
        self._child = isolation.start("kiln.observe.forwarding:to_webhook") if url else None
        self._write(url)  # not as an argument, which `ps` would show
        self._write(self._message("killed", "its process was killed"))

    def done(self, summary: dict[str, Any] | None = None, words: str = "") -> None:
        if self._child:
            summary = summary or RunFolder(self._out).read(SUMMARY)
            words = words or (closing_lines(summary).removeprefix("done: ") if summary else "")
            self._send(self._message("done", words) | {"summary": without_data(summary)})

    def ended(self, status: str, cause: str) -> None:
        self._send(self._message(status, cause) | {"cause": cause})

    def _message(self, status: str, words: str) -> dict[str, Any]:
        host = socket.gethostname()
        text = f"torchkiln: {self._out} on {host}: {status}. {words}"
        return {"text": text, "status": status, "run": str(self._out), "host": host}

    def _write(self, value: object) -> None:
        if self._child:
            with suppress(OSError):
                print(to_json_text(value), file=self._child.stdin, flush=True)

    def _send(self, message: dict[str, Any]) -> None:
        self._write(message)
        child, self._child = self._child, None
        if not child:
            return
        assert child.stdin and child.stdout
        with suppress(OSError):
            child.stdin.close()
        answers, output = [], child.stdout

        def listen() -> None:
            answers.extend(next(([json.loads(line)] for line in output if line.startswith("{")), []))

        (listener := threading.Thread(target=listen, daemon=True)).start()
        listener.join(_SECONDS_TO_WAIT)
        if failure := answers[0]["failure"] if answers else f"no response in {_SECONDS_TO_WAIT} s":
            fix = "check the URL. The post is retried three times, if the container keeps running."
            print(
                Finding("notify", "warning", f"cannot post to the --notify webhook: {failure}.", fix), file=sys.stderr
            )


@contextmanager
def notifying(url: str | None, out: Path) -> Iterator[Notifier]:
    """For `kiln.fit`, which has no supervisor."""
    notifier = Notifier(url, out)
    try:
        yield notifier
    except (Stopped, KeyboardInterrupt) as stop:
        notifier.ended("stopped", str(stop) or "stopped by SIGINT")
        raise
    except BaseException as error:
        known = next((each for each in (error, error.__context__) if isinstance(each, KilnError)), None)
        notifier.ended("failed", known.cause if known else f"{type(error).__name__}: {error}")
        raise
    notifier.done()


class Shutdown:
    def __init__(self, settings: Settings) -> None:
        """Make it before detaching, which loses the terminal."""
        if is_launched():
            fix = "let train start the ranks, or run your own shutdown command after torchrun."
            raise InputError("--shutdown-when cannot be used under your own torchrun.", fix)
        if is_remote() and not remote_job():
            fix = "give it to the outermost command: torchkiln run --host … -- train --shutdown-when done -- COMMAND"
            raise InputError("--shutdown-when within a script would not wait for the result to come home.", fix)
        self._settings, self._command = settings, power_command(settings.shutdown_command)
        self._is_attended, self._began, self.has_failed = _has_terminal() or bool(remote_job()), time.time(), False
        self._name = f".kiln-power-{os.getuid()}-{hashlib.sha256(os.fsencode(self._command)).hexdigest()[:12]}"
        self._lock = -1

    def register(self) -> None:
        """Other jobs with this command now leave the power-off to whichever ends last."""
        folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()  # runs may differ in TMPDIR
        self._lock = os.open(Path(folder, self._name), os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        lock = os.fdopen(self._lock)
        os.register_at_fork(after_in_child=lock.close)
        with suppress(OSError):
            lock_file(self._lock, shared=True, wait=True)

    def after(
        self, outcome: Outcome, child: Child, record: RunRecord | None, *, is_cancelled: bool, is_uploaded: bool
    ) -> bool:
        """Returns whether the bucket has the job's files."""
        try:
            with handling(set(STOP_SIGNALS) - {signal.SIGHUP}, signal.default_int_handler):
                reason = "the run was stopped with Ctrl-C" if is_cancelled else self._reason_to_stay_on(outcome, record)
                if job := remote_job():
                    reason = reason or self._wait_until_safe(job, outcome, child, record, is_uploaded=is_uploaded)
                    if reason:
                        self._block_power_off()
                        print_stderr(f"the machine stays on: {reason}")
                    else:
                        self._power_off()
                    return is_uploaded
                if record and self._settings.sync and not self._is_taken_over(record, outcome):
                    is_uploaded = is_uploaded or (not reason and self._upload(outcome, child, record))
                    missing = child.reason_to_stay_on(outcome) if is_uploaded else None
                    if missing and not reason:
                        fix = "copy what you need, and power off yourself. Write results to $KILN_OUT."
                        raise SyncConflictError(missing, fix)
                    if missing or (record.exists() and not is_uploaded):
                        self._block_power_off()
                if not reason and (os.isatty(0) or os.isatty(2)):
                    print_stderr(f"the machine powers off in {_SECONDS_TO_CANCEL} s; Ctrl-C keeps it on")
                    time.sleep(_SECONDS_TO_CANCEL)
                if reason := reason or self._reason_to_stay_on(outcome, record):
                    print_stderr(f"the machine stays on: {reason}")
                elif record and self._settings.sync and not is_uploaded:
                    print_stderr("the machine stays on: the run's latest state is only here")
                else:
                    self._power_off()
        except KeyboardInterrupt:
            self._block_power_off()
            print_stderr("the machine stays on")
        except KilnError as error:
            self.has_failed = not isinstance(error, SyncConflictError)
            self._alarm(f"THE MACHINE STAYS ON AND IS BILLING: {error.cause}", error.fix, record)
            if isinstance(error, SyncConflictError):
                self._block_power_off()
        return is_uploaded

    def _wait_until_safe(
        self, job: Path, outcome: Outcome, child: Child, record: RunRecord | None, *, is_uploaded: bool
    ) -> str | None:
        """Until the user's computer or the bucket has the result. Returns why the machine must stay on all the same."""
        if reason := results_left_behind(child):
            return reason
        print_stderr(
            "the machine powers off once the result is at home" + (" or in the bucket" if self._settings.sync else "")
        )
        time.sleep(_SECONDS_TO_LOG)
        (job / "spare").unlink(missing_ok=True)  # makes room on a full disk
        (job / "status").write_text(f"{outcome.status}\n")
        told_at = -math.inf
        while not (job / "home").exists():
            if time.time() - (job / "attached").stat().st_mtime > _SECONDS_TO_ATTACH:
                if record and self._settings.sync:
                    is_uploaded = is_uploaded or self._upload(outcome, child, record)
                    if is_uploaded and not child.reason_to_stay_on(outcome):
                        return None
                if time.monotonic() - told_at > _SECONDS_BETWEEN_ALARMS and record:
                    told_at = time.monotonic()
                    cause = "THE MACHINE IS STILL ON AND BILLING until the result is at home."
                    Notifier(self._settings.notify, record.path).ended("failed", f"{cause} Run the same command again.")
            time.sleep(_SECONDS_TO_LOG)
        return self._reason_to_stay_on(outcome, record)

    def _reason_to_stay_on(self, outcome: Outcome, record: RunRecord | None) -> str | None:
        if self._is_taken_over(record, outcome):
            return f"another command is running in {record and record.path}"
        if outcome.state != "done" and self._settings.shutdown_when == "done":
            return "the run did not finish; use --shutdown-when ended to power off in that case too"
        if outcome.status in (1, 2, 3) and self._is_attended and time.time() - self._began < _STARTUP_SECONDS:
            return "the run failed at startup, and you are at its terminal"
        return None

    def _is_taken_over(self, record: RunRecord | None, outcome: Outcome) -> bool:
        """A run that hangs inside a driver outlives SIGKILL, and keeps its lock."""
        return bool(record and not outcome.has_stalled and is_alive(record.path))

    def _upload(self, outcome: Outcome, child: Child, record: RunRecord) -> bool:
        """Tries until it succeeds, another command has taken the folder over, or the result is at home."""
        assert self._settings.sync
        told_at = -math.inf
        while not self._is_taken_over(record, outcome) and not ((job := remote_job()) and (job / "home").exists()):
            try:
                with closing(SyncProcess(record, self._settings.sync, child.words, child.script)) as sync:
                    sync.finish(max(seconds_of(self._settings.sync_timeout), _SECONDS_TO_CANCEL), retry=False)
                return True
            except SyncConflictError:
                raise
            except KilnError as error:
                if time.monotonic() - told_at > _SECONDS_BETWEEN_ALARMS:
                    told_at = time.monotonic()
                    fix = "fix that; or power off yourself, keep this machine's disk, and later run the same command."
                    self._alarm(
                        f"THE MACHINE IS STILL ON AND BILLING until the upload succeeds: {error.cause}", fix, record
                    )
            time.sleep(_SECONDS_BETWEEN_UPLOADS)
        return False

    def _alarm(self, cause: str, fix: str, record: RunRecord | None) -> None:
        print_stderr(Finding("shutdown", "error", cause, fix))
        if record:
            Notifier(self._settings.notify, record.path).ended("failed", f"{cause} Fix: {fix}")

    def _block_power_off(self) -> None:
        """Or a job that runs beside this one would power off when it ends."""
        with suppress(OSError):
            os.pwrite(self._lock, repr(time.time()).encode().ljust(_MARK_BYTES), 0)

    def _power_off(self) -> None:
        with suppress(OSError):  # of two runs that finish together, exactly one is the last
            unlock_file(self._lock)
            if not lock_file(self._lock):
                print_stderr("the machine stays on for another run, which will power it off")
                return
            lock_file(self._lock, shared=True, wait=True)
        if float(os.pread(self._lock, _MARK_BYTES, 0) or 0) > self._began:
            print_stderr("the machine stays on: a run that has ended beside this one has results only here")
            return
        print_stderr("powering off")
        os.sync()
        # Through a shell, which also runs a script that has no #! line.
        if status := subprocess.run(self._command, shell=True, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
            raise KilnError(f"the shutdown command exited with {status}, so it is still on.", "power it off yourself.")


def results_left_behind(child: Child) -> str:
    if not remote_job() or not (outside := child.results_outside(Path.cwd())):
        return ""
    return f"the command seems to have written {first_few(outside)}, outside the folder that goes home."


def power_command(given: str | None) -> str:
    """Validates the command at the start, so that a bad one does not leave the machine billing all night."""
    fix = "set --shutdown-command to a command that powers this machine off, or remove --shutdown-when."
    if given:
        try:
            program = next(word for word in shlex.split(given) if "=" not in word)
        except (ValueError, StopIteration):
            raise InputError("--shutdown-command is not a shell command.", fix) from None
        is_plain = re.fullmatch(r"[\w./-]+", program)  # only the shell can interpret anything else
        if is_plain and subprocess.run(["sh", "-c", 'command -v "$0"', program], capture_output=True).returncode:
            raise InputError(f"--shutdown-command needs {program}, which was not found.", fix)
        return given
    if (site := find_platform()) and site.name == "AutoDL" and Path(_AUTODL).exists():
        return _AUTODL
    found = shutil.which("shutdown", path=os.pathsep.join([os.environ.get("PATH", ""), "/sbin", "/usr/sbin"]))
    if not found or os.getuid():
        raise InputError("only root can power off." if found else "no shutdown command was found.", fix)
    return f"{shlex.quote(found)} -h now"


def _has_terminal() -> bool:
    """True even if the output is redirected."""
    with suppress(OSError), Path("/dev/tty").open("rb"):
        return True
    return os.isatty(2)
