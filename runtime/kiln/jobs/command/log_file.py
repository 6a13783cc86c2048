"""Writes a command's output to the log as plain lines, without secrets. Its memory use has a fixed limit."""

import math
import re
import time
from collections.abc import Callable

from kiln.jobs.command.secrets import Secrets

_LONGEST_LINE = 2**16
_SECONDS_BETWEEN_BARS = 10
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_OVERWRITTEN = re.compile(rb"^.*\r(?=[^\r\n])|\r+$", re.MULTILINE)


class LineWriter:
    """For one stream. A progress bar, which redraws its line, gets a line in the log now and then."""

    def __init__(self, write: Callable[[bytes], None], secrets: Secrets) -> None:
        self._write, self._secrets = write, secrets
        self._rest, self._bar_written_at = b"", -math.inf
        self._longest_secret = max(map(len, secrets.values), default=0)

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
