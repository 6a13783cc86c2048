"""Wheels built once from sources, and kept beside the lock: a second build could give other bytes."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import parse_wheel_filename

from torchkiln import digests, progress
from torchkiln.clients import pip
from torchkiln.clients.indexes import Indexes
from torchkiln.clients.process import ClientFailure
from torchkiln.clients.store import Store
from torchkiln.errors import InputError
from torchkiln.files import write_text
from torchkiln.lock.attempts import first_answer
from torchkiln.matrix.mirrors import expand


@dataclass(frozen=True)
class OwnWheels:
    folder: Path
    indexes: list[Indexes]
    store: Store

    def of(self, source: str, where: str, python: str, hashes: Sequence[str] = ()) -> Path:
        """The wheel for an address, or for a requirement that its index has only as source."""
        # Named by a digest, since the address may hold a token or a path of this machine.
        note = self.folder / f"{digests.of_value([identity(source), hashes])[:16]}.txt"
        if note.exists() and (wheel := self.folder / note.read_text().strip()).exists():
            return wheel
        with progress.task(f"make a wheel of {source}"), self.store.scratch() as scratch:
            try:
                made = first_answer(self.indexes, lambda at: pip.wheel(expand(source), hashes, python, at, scratch))
            except ClientFailure as failure:
                raise InputError(
                    f"{where}: cannot make a wheel of {source}:\n{failure.tail()}",
                    "check its name, address and hash, or build the wheel yourself and name that file instead.",
                ) from None
            if not _is_wheel(source) and any(tag.platform != "any" for tag in parse_wheel_filename(made.name)[3]):
                raise InputError(
                    f"{where}: {source} has compiled code, and a wheel built on this machine may not fit the image.",
                    "build it in the image (`torchkiln run -- pip wheel --no-deps …`), and name that file instead.",
                )
            self.folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(made, self.folder / made.name)
        write_text(note, made.name + "\n")
        return self.folder / made.name


def _is_wheel(source: str) -> bool:
    return urlsplit(source).path.endswith(".whl")


def identity(source: str) -> str:
    """A local file counts by its contents, so that a lock holds in any checkout."""
    if source.startswith("file://"):
        return digests.of_file(Path(unquote(urlsplit(source).path)))[:16]
    return digests.of_value(source)[:16]
