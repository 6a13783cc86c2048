"""A job's log: its captured output if it was detached, otherwise its events as text."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kiln.observe.event_log import Tail, parsed
from kiln.observe.formatting import describe_event, format_time
from kiln.ownership import is_command_run
from kiln.run_files import EVENTS, LOG, SETTINGS
from kiln.rundir.liveness import is_alive
from kiln.utils.printing import printable

_SECONDS_BETWEEN_STEPS = 10
_POLL_SECONDS = 0.5
_BYTES_A_LINE = 500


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
        texts = (line.decode(errors="replace").rstrip("\n") for line in lines) if self._is_output else self._told(lines)
        return (self._prefix + text for text in texts)

    def _told(self, lines: Iterable[bytes]) -> Iterator[str]:
        for record in parsed(lines):
            if record["event"] == "step":
                if record["time"] - self._step_shown_at < _SECONDS_BETWEEN_STEPS:
                    continue
                self._step_shown_at = record["time"]
            if words := describe_event(record):
                yield f"{format_time(record['time'])}  {words}"
