"""--notify: posts the command's result to a webhook. Imports no torch."""

import json
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.observe.json_text import to_json_text
from kiln.observe.terminal import closing_lines
from kiln.run_files import SUMMARY, without_data
from kiln.rundir.folder import RunFolder
from kiln.signals import Stopped
from kiln.system.checks.finding import Finding
from kiln.system.machine import isolation

_SECONDS_TO_WAIT = 5


class Notifier:
    """Posts only the first result that it is given. Without a URL it does nothing."""

    def __init__(self, url: str | None, out: Path) -> None:
        self._out = out
        self._child = isolation.start("kiln.observe.webhook:deliver") if url else None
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
