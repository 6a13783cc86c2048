"""The saves at a bucket URL, and what a folder knows of them.

A save is a manifest that lists objects, and counts once the manifest is there. No object is ever overwritten, so
machines need no lock and no conditional write, which OSS lacks. A generation is one line of work, and pruning never
reaches into another.
"""

import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kiln.errors import InputError
from kiln.files import atomic_write
from kiln.migrations.buckets import OLD_PREFIX, current_manifest, current_state, old_saves
from kiln.run_files import FRESH, SYNC_WORK, SYNCED_FILES, read_json
from kiln.rundir.completeness import File, Files, is_log, may_hold_state
from kiln.rundir.records import RunRecord
from kiln.storage import Bucket, ObjectMissingError

FORMAT = 2
_START = "folder-"
_MANIFEST = re.compile(rf"{_START}(\d+)/save-(\d+)-(\w+)\.json")


class Entry(NamedTuple):
    """One file of a save. `size` and `mtime_ns` are those that it had on the machine that last saw it."""

    size: int
    mtime_ns: int
    link: str | None = None
    key: str = ""
    """Its object. A symbolic link has none."""
    offset: int | None = None
    """Where it starts, if the object packs several files."""
    bytes: int = 0
    sha256: str = ""
    mode: int | None = None
    is_altered: bool = False
    """Text was masked that only looks like a secret, so the result may be whole only where it was written."""

    @property
    def file(self) -> File:
        return File(self.size, self.mtime_ns, self.link)

    @property
    def content(self) -> str:
        return self.link or self.sha256


Entries = dict[str, Entry]
"""By path in the folder."""


def files_of(entries: Entries) -> Files:
    return {path: entry.file for path, entry in entries.items()}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    kind: str
    format: int = FORMAT
    identity: dict[str, Any] = field(default_factory=dict)
    origin: int = 1
    """The generation in which the job last started over. Within one origin, a command's files fit together."""
    step: int | None = None
    finished: bool = False
    files: Entries = field(default_factory=dict)
    unfinished: Entries = field(default_factory=dict)
    """Files that may be half-written, or were moved aside. Nothing resumes from them."""

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Manifest":
        lists: dict[str, Any] = {
            name: {path: Entry(**each) for path, each in document[name].items()} for name in ("files", "unfinished")
        }
        return cls(**{name: document[name] for name in cls.__dataclass_fields__} | lists)

    def to_json(self) -> dict[str, Any]:
        lists = {"files": self.files, "unfinished": self.unfinished}
        return vars(self) | {name: {path: each._asdict() for path, each in it.items()} for name, it in lists.items()}

    @property
    def is_final(self) -> bool:
        """Then it is never pruned, and any change starts the next generation."""
        return self.finished or self.format < FORMAT

    @property
    def position(self) -> tuple[bool, int]:
        return self.finished, 0 if self.finished else self.step or 0

    def work(self) -> dict[str, str]:
        """Two saves that differ only in their logs hold the same work."""
        return {path: entry.content for path, entry in self.files.items() if not is_log(path)}

    def checkpoints(self) -> dict[str, str]:
        return {path: content for path, content in self.work().items() if may_hold_state(path)}

    def objects(self) -> set[str]:
        return {entry.key for entries in (self.files, self.unfinished) for entry in entries.values()}


class Save(NamedTuple):
    generation: int
    number: int
    writer: str
    """Names the start that uploaded it."""
    key: str

    @classmethod
    def new(cls, generation: int, number: int, writer: str) -> "Save":
        return cls(generation, number, writer, f"{prefix_of(generation)}save-{number:010}-{writer}.json")


def prefix_of(generation: int) -> str:
    return f"{_START}{generation:04}/"


class Archive:
    """The bucket's saves, as of the last `refresh`."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._manifests: dict[str, Manifest] = {}
        self.refresh()

    def refresh(self) -> None:
        self.listing = self.bucket.list(_START) | self.bucket.list(OLD_PREFIX)
        found = [
            Save(int(each[1]), int(each[2]), each[3], each[0])
            for each in map(_MANIFEST.fullmatch, self.listing)
            if each
        ]
        self.saves = sorted([*found, *(Save(*each) for each in old_saves(self.listing))])
        """The newest last."""
        self._manifests = {key: manifest for key, manifest in self._manifests.items() if key in self.listing}

    @property
    def last_generation(self) -> int:
        return self.saves[-1].generation if self.saves else 0

    def saves_of(self, generation: int) -> list[Save]:
        return [save for save in self.saves if save.generation == generation]

    def manifest(self, save: Save) -> Manifest:
        if save.key not in self._manifests:
            try:
                document = json.loads(self.bucket.read(save.key))
                if document["format"] > FORMAT:
                    cause = f"{self.bucket.address} has format {document['format']}, and this version reads {FORMAT}."
                    raise InputError(cause, "use a newer image.")
                self._manifests[save.key] = Manifest.from_json(current_manifest(save.key, document, self.bucket.read))
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ObjectMissingError("its manifest cannot be read", "") from None
        return self._manifests[save.key]

    def write(self, save: Save, manifest: Manifest) -> None:
        self.bucket.write(save.key, json.dumps(manifest.to_json()).encode())
        self._manifests[save.key] = manifest

    def holds(self, entry: Entry) -> bool:
        if entry.link or not (listed := self.listing.get(entry.key)):
            return bool(entry.link)
        return listed.bytes == entry.bytes if entry.offset is None else listed.bytes >= entry.offset + entry.bytes

    def prune(self, newest: Save, manifest: Manifest, *, has_new_work: bool) -> None:
        """Keeps `newest`, and the save before it with other checkpoints. The listing must be from before `newest`."""
        manifests: dict[Save, Manifest] = {}
        for save in self.saves:
            with suppress(ObjectMissingError):
                manifests |= {save: self.manifest(save)} if save.generation >= newest.generation else {}
        own = {
            save: each for save, each in manifests.items() if save.generation == newest.generation and not each.is_final
        }
        checkpoints = manifest.checkpoints()
        earlier = next((save for save in reversed(own) if own[save].checkpoints() != checkpoints), None)
        dropped = [save for save in own if save != earlier and own[save].position <= manifest.position]
        # A later generation may use this one's objects.
        kept = manifest.objects().union(
            *({save.key, *each.objects()} for save, each in manifests.items() if save not in dropped)
        )
        # An object that no manifest names may be another machine's upload, until this one has taken the lead.
        objects = self.listing if has_new_work else [key for save in dropped for key in own[save].objects()]
        prefix = prefix_of(newest.generation)
        for key in dict.fromkeys([*(save.key for save in dropped), *objects]):
            if key.startswith(prefix) and key not in kept and key in self.listing:
                with suppress(ObjectMissingError):
                    self.bucket.delete(key)
        if has_new_work:
            self.bucket.abort_uploads(prefix)


@dataclass(frozen=True, kw_only=True)
class SyncState:
    """What a folder last uploaded or downloaded."""

    address: str
    base: Manifest
    generation: int = 1
    writer: str = field(default_factory=lambda: secrets.token_hex(4))
    seen: str | None = None
    """The key of the newest save that this folder has taken into account."""
    fresh: dict[str, Any] = field(default_factory=dict)
    """The folder's mark of --fresh at that time."""
    is_restored: bool = False
    is_incomplete: bool = False
    """A download was cut off while it replaced the folder's files."""

    @classmethod
    def new(cls, record: RunRecord, address: str) -> "SyncState":
        return cls(address=address, base=Manifest(kind=record.kind), fresh=record.folder.read(FRESH))

    @classmethod
    def of(cls, record: RunRecord, address: str) -> "SyncState | None":
        document = read_json(record.path / SYNC_WORK / SYNCED_FILES)
        try:
            document = current_state(record, document)
            state = replace(cls(**document), base=Manifest.from_json(document["base"]))
        except (KeyError, TypeError, AttributeError):
            return None
        return state if (state.address, state.base.kind) == (address, record.kind) else None

    def write(self, record: RunRecord) -> "SyncState":
        with suppress(OSError):  # on a full disk, the next start finds its own save in the bucket
            (record.path / SYNC_WORK).mkdir(exist_ok=True)
            with atomic_write(record.path / SYNC_WORK / SYNCED_FILES) as partial:
                partial.write_text(json.dumps(vars(self) | {"base": self.base.to_json()}))
            record.note_sync({"address": self.address, "generation": self.generation, "restored": self.is_restored})
        return self

    def has_started_over(self, record: RunRecord) -> bool:
        return record.folder.read(FRESH) not in (self.fresh, {})

    def for_new_start(self) -> "SyncState":
        return replace(self, writer=secrets.token_hex(4))
