"""Which generation of the run at a --sync address a folder holds. Starting over or changing the run begins the next."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace

from kiln.run_files import IDENTITY, SYNC, SYNC_WORK
from kiln.rundir.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Mark:
    address: str
    generation: int
    identity: str | None
    """A digest. None stands for whatever run the folder is opened for."""
    restored: str | None = None
    damaged: list[str] = field(default_factory=list)
    """Uploads that were found damaged, and are ignored."""

    @classmethod
    def of(cls, folder: RunFolder, address: str) -> "Mark | None":
        document = folder.read(SYNC)
        try:
            mark = cls(**{name: document[name] for name in cls.__dataclass_fields__})
        except KeyError:
            return None
        return mark if mark.address == address else None

    def write(self, folder: RunFolder) -> None:
        folder.write_json(SYNC, asdict(self))


def identity_digest(folder: RunFolder) -> str:
    return hashlib.sha256(json.dumps(folder.read(IDENTITY), sort_keys=True).encode()).hexdigest()[:16]


def offer(folder: RunFolder, mark: Mark) -> None:
    """Leaves the mark that `stamp` uses if the folder has none once it is opened."""
    (folder.path / SYNC_WORK).mkdir(exist_ok=True)
    mark.write(RunFolder(folder.path / SYNC_WORK))


def stamp(folder: RunFolder, address: str) -> None:
    """Call it with the folder claimed and opened."""
    if mark := Mark.of(folder, address) or Mark.of(RunFolder(folder.path / SYNC_WORK), address):
        now = identity_digest(folder)
        replace(mark, generation=mark.generation + (mark.identity not in (None, now)), identity=now).write(folder)
