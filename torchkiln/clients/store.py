"""The download store: a cache of files named by their SHA-256, which all cells share."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from torchkiln.errors import BuilderError
from torchkiln.files import sha256_file
from torchkiln.lockfile import Entry
from torchkiln.matrix.project import cache_folder


class Store:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or cache_folder()
        self.files = self.root / "sha256"

    def path(self, sha256: str) -> Path:
        return self.files / sha256

    def has(self, sha256: str) -> bool:
        return self.path(sha256).is_file()

    def verified(self, entry: Entry) -> Path:
        """The path of a download, after checking its hash again: the file may have changed on disk."""
        path = self.path(entry.sha256)
        if sha256_file(path) != entry.sha256:
            path.unlink()
            raise BuilderError(
                f"the stored copy of {entry.filename} does not have its locked hash; it was deleted.",
                "run the command again to download a fresh copy.",
            )
        return path

    def add(self, file: Path, expected: str | None = None) -> str:
        """Move `file` in and return its hash. A file that is not the `expected` one is deleted instead."""
        sha256 = sha256_file(file)
        if expected in (None, sha256):
            self.files.mkdir(parents=True, exist_ok=True)
            with file.open("rb") as written:
                os.fsync(written.fileno())
            shutil.move(file, self.path(sha256))
        else:
            file.unlink()
        return sha256

    def add_copy(self, file: Path) -> str:
        if self.has(sha256 := sha256_file(file)):
            return sha256
        with self.scratch() as folder:
            return self.add(shutil.copyfile(file, folder / file.name))

    def folder(self, name: str) -> Path:
        path = self.root / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def download_lock(self) -> FileLock:
        """The lock to hold while downloading. Partial files have fixed names, so that a later run can resume them."""
        return FileLock(self.folder("partial") / "lock")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder on the store's own disk: /tmp is often too small, and a move from it is a copy."""
        with tempfile.TemporaryDirectory(dir=self.folder("scratch"), ignore_cleanup_errors=True) as folder:
            yield Path(folder)
