"""Notes on disk that outlive a kill: that an `up` may have spent unheard, and that a creation has had no answer."""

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
        self._asked = self._path.with_suffix(".asked")
        self.lock = _lock_of(self._path)
        """Held by the `up` of this name."""

    def write(self, text: str) -> None:
        write_text(self._path, text)

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def ask_for_creation(self) -> None:
        self._asked.touch()

    def settle_creation(self) -> None:
        self._asked.unlink(missing_ok=True)

    def seconds_in_doubt(self) -> float:
        """For how much longer a creation that had no answer may yet show its instance."""
        try:
            return max(0, _SECONDS_TO_APPEAR - abs(time.time() - self._asked.stat().st_mtime))
        except FileNotFoundError:
            return 0


def report_pending_rentals(folder: Path) -> None:
    for path in folder.glob("autodl-*.untold"):
        with suppress(Timeout, FileNotFoundError), _lock_of(path):
            progress.warn(f"an earlier `up` was cut off: {path.read_text(encoding='utf-8')}")
            path.unlink()


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), timeout=0)
