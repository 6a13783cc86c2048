"""What a folder last uploaded or downloaded."""

import secrets
from dataclasses import dataclass, field

from kiln.jobs.sync.folder.archive import STUDY_KIND, Entries, entries_as_json, entries_from
from kiln.run_files import SYNC_WORK, SYNCED_FILES
from kiln.rundir.command_folder import Attempts
from kiln.rundir.folder import RunFolder
from kiln.rundir.written_files import File, command_files, study_files


@dataclass(frozen=True, kw_only=True)
class FolderState:
    address: str
    kind: str
    generation: int = 1
    writer: str = field(default_factory=lambda: secrets.token_hex(4))
    seen: str | None = None
    """The key of the newest save that this folder has taken into account."""
    files: Entries = field(default_factory=dict)
    unfinished: Entries = field(default_factory=dict)

    @classmethod
    def of(cls, folder: RunFolder, address: str) -> "FolderState | None":
        document = RunFolder(folder.path / SYNC_WORK).read(SYNCED_FILES)
        try:
            values = {name: document[name] for name in cls.__dataclass_fields__}
            values |= {name: entries_from(values[name]) for name in ("files", "unfinished")}
            state = cls(**values)
        except (KeyError, TypeError, AttributeError):
            return None
        return state if state.address == address else None

    def write(self, folder: RunFolder) -> "FolderState":
        (folder.path / SYNC_WORK).mkdir(exist_ok=True)
        entries = {"files": entries_as_json(self.files), "unfinished": entries_as_json(self.unfinished)}
        RunFolder(folder.path / SYNC_WORK).write_json(SYNCED_FILES, vars(self) | entries)
        return self

    def local_files(self, folder: RunFolder) -> dict[str, File]:
        if self.kind == STUDY_KIND:
            return study_files(folder.path)
        return command_files(folder.path, Attempts.of(folder).since, self.files)

    def changed_among(self, files: dict[str, File]) -> set[str]:
        return {path for path, file in files.items() if path not in self.files or self.files[path].file != file}
