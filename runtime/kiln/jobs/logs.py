"""A job's output: copied to its log without secrets, read back, and kept going in the background by --detach."""

import fcntl
import json
import math
import os
import re
import select
import shlex
import signal
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from kiln.console import printable
from kiln.errors import InputError
from kiln.observe.events import Tail, parsed
from kiln.observe.terminal import describe_event, format_time
from kiln.run_files import EVENTS, LOG, SETTINGS, is_command_run
from kiln.rundir.folder import is_alive, unwritable
from kiln.rundir.secrets import UNFINISHED_KEY, Secrets
from kiln.signals import Stopped, handling, shell_status

_CHUNK_BYTES = 2**16
_TAIL_BYTES = 2**15
_SECONDS_TO_DRAIN = 1
_LONGEST_LINE = 2**16
_SECONDS_BETWEEN_BARS = 10
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_OVERWRITTEN = re.compile(rb"^.*\r(?=[^\r\n])|\r+$", re.MULTILINE)

_SECONDS_BETWEEN_STEPS = 10
_POLL_SECONDS = 0.5
_BYTES_A_LINE = 500

_SECONDS_TO_START = 30
_INITS = ("tini", "docker-init", "dumb-init", "catatonit", "podman-init")


class Output:
    """Takes over this process's descriptors 1 and 2, which a child inherits. Its standard input stays as it is."""

    def __init__(self, log: Path | None, secrets: Secrets, *, is_shown: bool) -> None:
        self.log = log and log.absolute()
        """None until the run has its folder."""
        self._followed = (job := remote_job()) and job / "log"
        """A copy for `torchkiln run --host`, since --fresh or the command may move the log."""
        self._tail, self._lock = b"", threading.Lock()
        # One channel for both keeps their lines in order.
        groups = [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]
        self._channels = [_Channel(group, LineWriter(self._write, secrets), is_shown) for group in groups]

    def take_tail(self) -> str:
        """The last lines since the previous call."""
        for channel in self._channels:
            channel.drain()
        with self._lock:
            tail, self._tail = self._tail, b""
        return tail.decode(errors="replace")

    def resize(self) -> None:
        for channel in self._channels:
            channel.resize()

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _write(self, lines: bytes) -> None:
        with self._lock:
            self._tail = (self._tail + lines[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            for path in filter(None, (self._followed, self.log)):
                # Each time, since the command may have deleted it. A full disk must not stop the command.
                with suppress(OSError), path.open("ab") as log:
                    log.write(lines)


@contextmanager
def captured(log: Path | None, secrets: Secrets, *, is_shown: bool) -> Iterator[Output]:
    _flush()
    output = Output(log, secrets, is_shown=is_shown)
    try:
        with handling([signal.SIGWINCH], lambda *_: output.resize()):
            yield output
    finally:
        _flush()
        output.close()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


class _Channel:
    def __init__(self, numbers: tuple[int, ...], lines: "LineWriter", is_shown: bool) -> None:
        self._numbers, self._lines, self._is_shown = numbers, lines, is_shown
        self._shown = os.dup(numbers[0])
        self._reader, writer = os.openpty() if os.isatty(self._shown) else os.pipe()
        if os.isatty(writer):
            modes = termios.tcgetattr(writer)
            modes[1] &= ~termios.OPOST  # the real terminal does that
            termios.tcsetattr(writer, termios.TCSANOW, modes)
            self.resize()
        for number in numbers:
            os.dup2(writer, number)
        os.close(writer)
        self._busy, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._copy, name="kiln-output", daemon=True)
        self._thread.start()

    def resize(self) -> None:
        with suppress(OSError):
            fcntl.ioctl(self._reader, termios.TIOCSWINSZ, fcntl.ioctl(self._shown, termios.TIOCGWINSZ, bytes(8)))

    def drain(self) -> None:
        """Not for ever: a process that the command has left in the background may go on writing."""
        deadline = time.monotonic() + _SECONDS_TO_DRAIN
        while time.monotonic() < deadline and select.select([self._reader], [], [], 0.02)[0]:
            time.sleep(0.01)
        with self._busy:
            self._lines.close()

    def close(self) -> None:
        for number in self._numbers:
            os.dup2(self._shown, number)
        # A slow reader, such as a pager, gets all that is still buffered: at most a few chunks.
        for _ in range(4):
            self._thread.join(0.05)
            with self._busy:
                pass
        with self._busy:
            self._is_closed = True
            self._lines.close()

    def _copy(self) -> None:
        with suppress(OSError):  # a pseudo-terminal ends with EIO
            while select.select([self._reader], [], []):
                with self._busy:
                    if self._is_closed or not (chunk := os.read(self._reader, _CHUNK_BYTES)):
                        return
                    self._lines.feed(chunk)
                    self._show(memoryview(chunk))

    def _show(self, chunk: memoryview) -> None:
        while chunk and self._is_shown:
            try:
                chunk = chunk[os.write(self._shown, chunk) :]
            except BlockingIOError:
                select.select([], [self._shown], [])
            except OSError:  # the terminal or the reader is gone, and the log goes on
                self._is_shown = False


class LineWriter:
    """Makes plain lines of one stream, without secrets and in a fixed amount of memory.

    A progress bar, which redraws its line, gets a line in the log now and then.
    """

    def __init__(self, write: Callable[[bytes], None], secrets: Secrets) -> None:
        self._write, self._secrets = write, secrets
        self._rest, self._bar_written_at = b"", -math.inf
        self._longest_secret = secrets.longest

    def feed(self, chunk: bytes) -> None:
        self._rest += chunk
        if len(self._rest) < _LONGEST_LINE and UNFINISHED_KEY.search(self._rest):  # only its first line says what it is
            return
        lines, newline, self._rest = self._rest.rpartition(b"\n")
        if newline:
            self._write(self._plain(lines + newline))
        if (redrawn := self._rest.rstrip(b"\r").rfind(b"\r")) >= 0:
            bar, self._rest = self._rest[:redrawn], self._rest[redrawn + 1 :]
            if time.monotonic() - self._bar_written_at > _SECONDS_BETWEEN_BARS and (bar := self._plain(bar)).strip():
                self._bar_written_at = time.monotonic()
                self._write(bar + b"\n")
        if len(self._rest) > _LONGEST_LINE + self._longest_secret:
            text = self._plain(self._rest)
            end = max(0, len(text) - self._longest_secret)  # the rest may be the start of a secret
            self._write(text[:end] + b"\n")
            self._rest = text[end:]

    def close(self) -> None:
        if self._rest:
            self._write(self._plain(self._rest.removesuffix(b"\n") + b"\n"))
            self._rest = b""

    def _plain(self, text: bytes) -> bytes:
        text = _ESCAPES.sub(b"", text) if b"\x1b" in text else text
        return self._secrets.hide(_OVERWRITTEN.sub(b"", text) if b"\r" in text else text)


def show_logs(paths: list[Path], say: Callable[[str], None], *, last: int | None, follow: bool) -> None:
    logs = [_Log(path, f"{path}: " if len(paths) > 1 else "") for path in paths]
    while logs:
        for log in list(logs):
            continues = follow and is_alive(log.folder)  # checked before reading, or the last lines could be missed
            for line in log.new_lines() if last is None else deque(log.new_lines(), last):
                say(line)
            if not continues:
                logs.remove(log)
        last = None
        time.sleep(_POLL_SECONDS if logs else 0)


def last_lines(log: Path, count: int) -> str:
    """It reads only the end, since a log may be very large."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - count * _BYTES_A_LINE))
        return printable(b"".join(deque(file, count)).decode(errors="replace"))
    return ""


class _Log:
    def __init__(self, folder: Path, prefix: str) -> None:
        self.folder, self._prefix, self._step_shown_at = folder, prefix, 0.0
        log, settings = folder / LOG, folder / SETTINGS
        # Each start rewrites the settings, so a log older than them is from an earlier start.
        self._is_output = log.exists() and (not settings.exists() or log.stat().st_mtime >= settings.stat().st_mtime)
        self._is_output |= is_command_run(folder)  # whose settings.json is its own
        self._tail = Tail(log if self._is_output else folder / EVENTS)

    def new_lines(self) -> Iterator[str]:
        lines = self._tail.lines()
        texts = (
            (line.decode(errors="replace").rstrip("\n") for line in lines)
            if self._is_output
            else self._described(lines)
        )
        return (self._prefix + text for text in texts)

    def _described(self, lines: Iterable[bytes]) -> Iterator[str]:
        for record in parsed(lines):
            if record["event"] == "step":
                if record["time"] - self._step_shown_at < _SECONDS_BETWEEN_STEPS:
                    continue
                self._step_shown_at = record["time"]
            if words := describe_event(record):
                yield f"{format_time(record['time'])}  {words}"


def detach_into(folder: Path, *, marker_file: str, as_json: bool) -> Path:
    """Returns the log, only in the background. The foreground waits for `marker_file`, to show an early failure."""
    if is_alive(folder):
        raise InputError(f"another run is writing {folder}.", "wait for it, or give another --out.")
    name = shlex.quote(str(folder))
    words = f"watch it:  kiln runs logs --follow {name}\nstop it:   kiln runs stop {name}"
    return detach(folder / LOG, marker_file=folder / marker_file, words=words, as_json=as_json)


@cache
def remote_job() -> Path | None:
    """The folder through which `torchkiln run --host` follows this command. A `train` within it is no such job."""
    return Path(folder).absolute() if (folder := os.environ.pop("TORCHKILN_JOB", "")) else None


def detach(log: Path, *, marker_file: Path | None, words: str, as_json: bool = False) -> Path:
    """Call it before any thread is started."""
    job = remote_job()
    if _is_the_container() and not job:
        fix = "remove --detach, and start the container with `docker run --detach`."
        raise InputError("--detach would stop this container, and the run with it.", fix)
    if job and as_json:
        raise InputError("--json does not go with --host.", "drop it, and read the run's summary.json once it is home.")
    if job and Path(os.path.relpath(log)).parts[0] == "..":
        fix = "set --out to a folder below the current one, such as runs/first."
        raise InputError(f"{log.parent} is outside the current folder, so its result could not come home.", fix)
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("ab")
    except OSError as error:
        raise unwritable(error) from None
    offset, before = output.tell(), _stamp(marker_file)
    sys.stdout.flush()
    sys.stderr.flush()
    with output, Path(os.devnull).open("rb") as nothing:
        if job:  # it is detached already
            return log
        if not (pid := os.fork()):
            os.setsid()
            for number, file in enumerate((nothing, output, output)):
                os.dup2(file.fileno(), number)
            return log
    status = _status_at_start(pid, marker_file, before)
    if status is not None:
        sys.stderr.write(log.read_bytes()[offset:].decode(errors="replace"))
    if as_json and not status:
        print(json.dumps({"pid": pid, "out": str(log.parent), "log": str(log)}))
    elif status is None:
        print(f"running in the background as process {pid}; the log is {log}\n{words}")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status or 0)  # skip cleanup: the background process owns whatever this one opened


def _status_at_start(pid: int, marker_file: Path | None, before: int | None) -> int | None:
    deadline = time.monotonic() + (_SECONDS_TO_START if marker_file else 1)
    with suppress(KeyboardInterrupt, Stopped):
        while time.monotonic() < deadline and _stamp(marker_file) == before:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return shell_status(os.waitstatus_to_exitcode(status))
            time.sleep(0.05)
    return None


def _stamp(path: Path | None) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns if path else None
    return None


def _is_the_container() -> bool:
    with suppress(psutil.Error):
        return os.getpid() == 1 or (os.getppid() == 1 and psutil.Process(1).name() in _INITS)
    return False
