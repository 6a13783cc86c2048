"""Which generation of the run at a --sync address a folder holds. Starting over or changing the run begins the next."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace

from kiln.run_files import IDENTITY, SYNC, SYNC_WORK
from kiln.rundir.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class SyncState:
    address: str
    generation: int
    identity: str | None
    """A digest. None stands for whatever run the folder is opened for."""
    restored: str | None = None
    damaged: list[str] = field(default_factory=list)
    """Uploads that were found damaged, and are ignored."""

    @classmethod
    def of(cls, folder: RunFolder, address: str) -> "SyncState | None":
        document = folder.read(SYNC)
        try:
            sync_state = cls(**{name: document[name] for name in cls.__dataclass_fields__})
        except KeyError:
            return None
        return sync_state if sync_state.address == address else None

    def write(self, folder: RunFolder) -> None:
        folder.write_json(SYNC, asdict(self))


def identity_digest(folder: RunFolder) -> str:
    return hashlib.sha256(json.dumps(folder.read(IDENTITY), sort_keys=True).encode()).hexdigest()[:16]


def stage_sync_state(folder: RunFolder, sync_state: SyncState) -> None:
    """Saves the state for `record_generation`, which uses it if the opened run folder has none of its own."""
    (folder.path / SYNC_WORK).mkdir(exist_ok=True)
    sync_state.write(RunFolder(folder.path / SYNC_WORK))


def record_generation(folder: RunFolder, address: str) -> None:
    """Starts the next generation if the run's identity has changed. The folder must be locked and opened."""
    if sync_state := SyncState.of(folder, address) or SyncState.of(RunFolder(folder.path / SYNC_WORK), address):
        now = identity_digest(folder)
        replace(
            sync_state, generation=sync_state.generation + (sync_state.identity not in (None, now)), identity=now
        ).write(folder)
