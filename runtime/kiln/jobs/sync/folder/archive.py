"""The saves of a folder at a bucket URL. A save is an index of objects, and no object is ever overwritten."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property

from kiln.errors import InputError
from kiln.run_files import FORMAT
from kiln.rundir.written_files import File, is_log
from kiln.storage.bucket import Bucket, Gone

START = "folder-"
COMMAND_KIND, STUDY_KIND = "command", "study"
_INDEX = re.compile(rf"{START}(\d+)/save-(\d+)-(\w+)\.json")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One file of a save. A symbolic link has no object."""

    key: str = ""
    bytes: int = 0
    sha256: str = ""
    link: str | None = None
    is_executable: bool = False
    size: int
    mtime_ns: int
    """With `size`, of the file as it was when it was uploaded or downloaded."""

    @property
    def file(self) -> File:
        return File(self.size, self.mtime_ns, self.link)

    @property
    def content(self) -> str:
        return self.link or self.sha256


Entries = dict[str, Entry]
"""By path in the folder."""


def entries_from(document: Mapping[str, dict]) -> Entries:
    return {path: Entry(**entry) for path, entry in document.items()}


def entries_as_json(entries: Entries) -> dict[str, dict]:
    return {path: asdict(entry) for path, entry in entries.items()}


def work_in(entries: Entries) -> dict[str, str]:
    """Two saves that differ only in their logs hold the same work."""
    return {path: entry.content for path, entry in entries.items() if not is_log(path)}


@dataclass(frozen=True)
class Index:
    kind: str
    files: Entries
    unfinished: Entries
    """Files that may be half-written. Training never resumes from them."""


@dataclass(frozen=True)
class Save:
    generation: int
    number: int
    writer: str
    """Names the start of the command that uploaded it."""
    bucket: Bucket

    @property
    def key(self) -> str:
        return f"{prefix_of(self.generation)}save-{self.number:010}-{self.writer}.json"

    @cached_property
    def index(self) -> Index:
        try:
            document = json.loads(self.bucket.read(self.key))
            if document["format"] != FORMAT:
                cause = f"{self.bucket.address} has format {document['format']}, and this version reads {FORMAT}."
                raise InputError(cause, "use a newer image.")
            return Index(document["kind"], entries_from(document["files"]), entries_from(document["unfinished"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Gone("its index cannot be read", "") from None

    def write(self, index: Index) -> None:
        files = {"files": entries_as_json(index.files), "unfinished": entries_as_json(index.unfinished)}
        self.bucket.write(self.key, json.dumps({"format": FORMAT, "kind": index.kind} | files, indent=1).encode())


def prefix_of(generation: int) -> str:
    return f"{START}{generation:04}/"


class Archive:
    """The bucket's saves at the moment of listing."""

    def __init__(self, bucket: Bucket, generation: int | None = None) -> None:
        self.bucket, self.listing = bucket, bucket.list(prefix_of(generation) if generation else START)
        found = filter(None, map(_INDEX.fullmatch, self.listing))
        self.saves = [Save(*each, bucket) for each in sorted((int(key[1]), int(key[2]), key[3]) for key in found)]
        """The newest last."""

    def holds(self, entry: Entry) -> bool:
        return bool(entry.link) or (entry.key in self.listing and self.listing[entry.key].bytes == entry.bytes)

    def prune(self, newest: Save, index: Index, *, has_new_work: bool) -> None:
        """Keeps `newest`, and the save before it that holds other work. The listing must be from before `newest`."""
        indexes = {}
        for save in self.saves:
            with suppress(Gone):
                indexes[save.key] = save.index
        work = work_in(index.files)
        earlier = [key for key, each in indexes.items() if work_in(each.files) != work][-1:]
        kept = {*earlier, *_objects_of(index), *(key for save in earlier for key in _objects_of(indexes[save]))}
        # An object that no index names may be another machine's upload, until this one has taken the lead.
        objects = self.listing if has_new_work else [key for each in indexes.values() for key in _objects_of(each)]
        for key in dict.fromkeys([*(save.key for save in self.saves), *objects]):
            if key not in kept and key in self.listing:
                with suppress(Gone):
                    self.bucket.delete(key)
        if has_new_work:
            self.bucket.abort_uploads(prefix_of(newest.generation), lambda key: True)


def _objects_of(index: Index) -> list[str]:
    return [entry.key for entry in (*index.files.values(), *index.unfinished.values())]
