"""How quickly a run's checkpoints reach its bucket, so that --time-limit can reserve time for the last upload."""

import time
from collections.abc import Callable
from contextlib import suppress

from kiln.observe.events import Event, Warned
from kiln.run_files import SYNC_WORK
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings
from kiln.settings.value_types import seconds_of

RATE_FILE = "pace.json"
_UPLOADS_AT_A_STOP = 3
"""One that is under way, the newest checkpoint and the best."""
_POLL_SECONDS = 1


def record_upload_rate(folder: RunFolder, sent_bytes: int, seconds: float) -> None:
    """An upload much smaller than an earlier one was no checkpoint, and is ignored."""
    if 2 * sent_bytes > uploaded_checkpoint_bytes(folder):
        with suppress(OSError):
            rate = {"seconds_a_byte": seconds / sent_bytes, "bytes": sent_bytes}
            RunFolder(folder.path / SYNC_WORK).write_json(RATE_FILE, rate)


def uploaded_checkpoint_bytes(folder: RunFolder) -> int:
    return RunFolder(folder.path / SYNC_WORK).read(RATE_FILE).get("bytes", 0)


class UploadTime:
    """The training process's view of what the uploader has measured."""

    def __init__(self, folder: RunFolder, limit: float, tell: Callable[[Event], None]) -> None:
        self._work, self._limit, self._tell = RunFolder(folder.path / SYNC_WORK), limit, tell
        self._has_warned = False
        self._seconds_a_byte, self._looked = 0.0, -float("inf")

    @classmethod
    def of(cls, folder: RunFolder, settings: Settings, tell: Callable[[Event], None]) -> "UploadTime | None":
        if settings.sync and settings.time_limit and not settings.dry_run:
            return cls(folder, seconds_of(settings.time_limit), tell)
        return None

    def seconds(self, checkpoint_bytes: int) -> float:
        """0 until it is measured. At most half the limit, or on a slow link a run would hardly train."""
        if time.monotonic() - self._looked > _POLL_SECONDS:
            self._seconds_a_byte, self._looked = self._work.read(RATE_FILE).get("seconds_a_byte", 0), time.monotonic()
        needed = _UPLOADS_AT_A_STOP * checkpoint_bytes * self._seconds_a_byte
        if needed > self._limit / 2 and not self._has_warned:
            self._has_warned = True
            cause = f"the last uploads may take {needed:,.0f} s on this connection, and finish after --time-limit."
            self._tell(Warned(cause=cause, fix=f"set a limit of {2 * needed:,.0f}s or more, or use a closer bucket."))
        return min(needed, self._limit / 2)
