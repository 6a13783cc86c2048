"""The wheels and models of an install, each checked against its hash as it is taken out."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PREFIX = Path(sys.prefix)
WORK = Path(__file__).parent
_CHUNK_BYTES = 2**22


@dataclass
class Failure(Exception):
    cause: str
    fix: str
    status: int = 1


@dataclass
class NeedsUpload(Exception):
    """No index that this machine reaches has these wheels."""

    hashes: list[str]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass
class Payload:
    bundle: Path
    start: int
    places: dict[str, list[int]]
    """Offset and size in the bundle, by hash."""
    store: Path | None
    """Holds what the bundle does not."""
    takes_uploads: bool

    def has(self, sha256: str) -> bool:
        return sha256 in self.places or bool(self.store and (self.store / sha256).exists())

    def put(self, sha256: str, target: Path) -> None:
        digest = hashlib.sha256()
        if self.store and sha256 not in self.places:
            stored = self.store / sha256
            for chunk in _chunks(stored, 0, stored.stat().st_size):
                digest.update(chunk)
            if digest.hexdigest() != sha256:
                stored.unlink()
                if self.takes_uploads:  # one that was cut off leaves the start of a file
                    raise NeedsUpload([sha256])
                cause = f"the stored copy of {target.name} does not have its locked hash; it was thrown away."
                raise Failure(cause, "run the command again to download it afresh.")
            target.symlink_to(stored)
            return
        offset, size = self.places[sha256]
        with target.open("wb") as file:
            for chunk in _chunks(self.bundle, self.start + offset, size):
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != sha256:
            target.unlink()
            raise Failure(f"{self.bundle} is damaged, in {target.name}.", "upload it again, and run it again.", 2)


def _chunks(path: Path, offset: int, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        for done in range(0, size, _CHUNK_BYTES):
            yield file.read(min(_CHUNK_BYTES, size - done))
