"""The run folder of a user's command, which shares it with whatever the command writes."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from kiln.ownership import has_command_summary, is_command_run
from kiln.run_files import ATTEMPTS, COMMAND, EVENTS, LOCK, SUMMARY
from kiln.rundir.folder import RunFolder

SECOND = 10**9
LONGEST_SAVE_PAUSE = 60 * SECOND
"""How long a command may write nothing in the middle of saving a checkpoint."""
_BETWEEN_EVENTS = 30 * SECOND
_MOST_CRASHES = 1000


def write_command(folder: RunFolder, record: dict[str, Any], summary: dict[str, Any] | None = None) -> None:
    """summary.json is only a copy, since the command may write a file of that name."""
    is_ours = has_command_summary(folder.path) or not os.path.lexists(folder.path / SUMMARY)
    folder.write_json(COMMAND, record | {"summary": summary})
    if is_ours and summary:
        folder.write_json(SUMMARY, summary)
    elif is_ours:
        (folder.path / SUMMARY).unlink(missing_ok=True)


def file_system_time(folder: RunFolder) -> int:
    """Now, in nanoseconds. A file server's clock may differ from this machine's."""
    (folder.path / LOCK).touch()
    return (folder.path / LOCK).stat().st_mtime_ns


@dataclass(frozen=True, kw_only=True)
class Attempts:
    """When the command ran in this folder, by the file system's clock."""

    since: int
    """Older files are not the command's."""
    began: int | None = None
    """Of the attempt that has not ended."""
    last_began: int = 0
    """Of the last attempt, ended or not. Older files are an earlier start's."""
    continues: bool = False
    """Whether the last attempt found the same command unfinished."""
    is_resuming: bool = False
    """Whether the last attempt is known to continue from an earlier one."""
    crashes: list[list[int]] = field(default_factory=list)
    """The first and last moment of each period whose files may have been cut off."""

    @classmethod
    def of(cls, folder: RunFolder) -> "Attempts":
        document = folder.read(ATTEMPTS)
        if "since" not in document:
            return cls(since=0 if is_command_run(folder.path) else file_system_time(folder))
        return cls(**{name: document[name] for name in cls.__dataclass_fields__.keys() & document.keys()})

    def write(self, folder: RunFolder) -> "Attempts":
        folder.write_json(ATTEMPTS, asdict(self))
        return self

    def started(self, folder: RunFolder, *, continues: bool = False, is_resuming: bool = False) -> "Attempts":
        now = file_system_time(folder)
        return replace(self, began=now, last_began=now, continues=continues, is_resuming=is_resuming)

    def succeeded(self) -> "Attempts":
        return replace(self, began=None)

    def crashed(self, folder: RunFolder) -> "Attempts":
        """Also for an attempt that was killed long ago, which its last event dates."""
        if self.began is None:
            return self
        last = self.began
        with suppress(OSError):
            last = max(last, (folder.path / EVENTS).stat().st_mtime_ns)
        period = [max(self.began, last - LONGEST_SAVE_PAUSE), min(file_system_time(folder), last + _BETWEEN_EVENTS)]
        return replace(self, began=None, crashes=[*self.crashes, period][-_MOST_CRASHES:])

    def crash_at(self, time: int) -> int | None:
        return next((last for first, last in self.crashes if first <= time <= last), None)
