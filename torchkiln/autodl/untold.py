"""A note on disk that an `up` may have spent, for as long as its user has not been told. It outlives a kill."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torchkiln import progress
from torchkiln.files import write_text


class Untold:
    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"autodl-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.untold"
        self.lock = _lock_of(self._path)
        """Held by the `up` of this name."""

    def write(self, text: str) -> None:
        write_text(self._path, text)

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)


def tell_untold(folder: Path) -> None:
    for path in folder.glob("autodl-*.untold"):
        with suppress(Timeout, FileNotFoundError), _lock_of(path):
            progress.warn(f"an earlier `up` was cut off: {path.read_text(encoding='utf-8')}")
            path.unlink()


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), timeout=0)
