"""Marker files that survive a killed `up`: an unreported instance may be billing, or a create request is open."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torchkiln import progress
from torchkiln.files import write_text

_SECONDS_TO_APPEAR = 300


class PendingRental:
    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"autodl-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.untold"
        self._create_marker = self._path.with_suffix(".asked")
        self.lock = _lock_of(self._path)
        """Held while `up` runs for this instance name."""

    def write(self, text: str) -> None:
        write_text(self._path, text)

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def mark_create_requested(self) -> None:
        self._create_marker.touch()

    def mark_create_resolved(self) -> None:
        self._create_marker.unlink(missing_ok=True)

    def seconds_until_create_expires(self) -> float:
        """How much longer an unanswered create request may still produce an instance."""
        try:
            return max(0, _SECONDS_TO_APPEAR - abs(time.time() - self._create_marker.stat().st_mtime))
        except FileNotFoundError:
            return 0


def report_pending_rentals(folder: Path) -> None:
    for path in folder.glob("autodl-*.untold"):
        with suppress(Timeout, FileNotFoundError), _lock_of(path):
            progress.warn(f"an earlier `up` was interrupted: {path.read_text(encoding='utf-8')}")
            path.unlink()


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), timeout=0)
