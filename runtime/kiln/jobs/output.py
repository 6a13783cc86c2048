"""Copies standard output and error to the log, and still shows them. A terminal stays a terminal."""

import fcntl
import math
import os
import re
import select
import signal
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln.rundir.secrets import Secrets
from kiln.signals import handling

_CHUNK_BYTES = 2**16
_TAIL_BYTES = 2**15
_SECONDS_TO_DRAIN = 1
_LONGEST_LINE = 2**16
_SECONDS_BETWEEN_BARS = 10
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_OVERWRITTEN = re.compile(rb"^.*\r(?=[^\r\n])|\r+$", re.MULTILINE)


class Output:
    """Takes over this process's descriptors 1 and 2, which a child inherits. Its standard input stays as it is."""

    def __init__(self, log: Path | None, secrets: Secrets, *, is_shown: bool) -> None:
        self.log = log and log.absolute()
        """None until the run has its folder."""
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
        with self._lock, suppress(OSError):  # a full disk must not stop the command
            self._tail = (self._tail + lines[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            if self.log:
                with self.log.open("ab") as log:  # each time, since the command may have deleted it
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
        lines, newline, self._rest = (self._rest + chunk).rpartition(b"\n")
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
            self.feed(b"\n")

    def _plain(self, text: bytes) -> bytes:
        text = _ESCAPES.sub(b"", text) if b"\x1b" in text else text
        return self._secrets.hide(_OVERWRITTEN.sub(b"", text) if b"\r" in text else text)
