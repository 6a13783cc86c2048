"""Uploads the complete files that have changed in a folder, as its next save."""

import math
import os
import secrets
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from kiln.checkpoints.directory import digest_of
from kiln.errors import InputError, KilnError
from kiln.jobs.sync.folder.archive import STUDY_KIND, Archive, Entries, Entry, Index, Save, prefix_of, work_in
from kiln.jobs.sync.folder.changes import still_needed, without_dangling_links
from kiln.jobs.sync.folder.state import FolderState
from kiln.jobs.sync.push import OUTGOING, Taken, link_or_copy
from kiln.run_files import ATTEMPTS, COMMAND, STUDY, STUDY_STORE, SYNC_WORK
from kiln.rundir.command_folder import Attempts
from kiln.rundir.completeness import Completeness
from kiln.rundir.folder import RunFolder
from kiln.rundir.upload_rate import record_upload_rate
from kiln.rundir.written_files import File, checkpoint_of, is_log, leads_inside
from kiln.storage.bucket import PART_BYTES, Bucket, Gone

_SECONDS_BETWEEN_LOGS = 60
_FILES_AT_ONCE = 4
_TRIES, _MOST_LOSSES = 10, 3


class _Changed(Exception):
    """The folder has changed under the upload, which starts again."""


class FolderPusher:
    def __init__(self, folder: RunFolder, bucket: Bucket, on_bytes: Callable[[int], None] = lambda count: None) -> None:
        self._folder, self._bucket, self._on_bytes = folder, bucket, on_bytes
        self.state = FolderState.of(folder, bucket.address)
        self._uploaded: dict[tuple[str, File], Entry] = {}
        """Since the last save, so that a retry does not upload them again."""
        self._logs_due_at, self._losses = -math.inf, 0
        self.untidy: str | None = None
        """Why old saves could not be deleted."""
        self.left_out: list[str] = []
        """Symbolic links that lead out of the folder."""

    def push(self, *, is_last: bool = False) -> FolderState | None:
        """`is_last` says that nothing writes any more. None if nothing is synced from this folder yet."""
        for _ in range(_TRIES):
            if not self.state or not any((self._folder.path / name).exists() for name in (COMMAND, STUDY)):
                return None
            (self._folder.path / SYNC_WORK).mkdir(exist_ok=True)
            with suppress(_Changed):
                if (doubtful := self._push_complete(self.state, is_last)) and is_last:
                    self._push_unfinished(self.state, doubtful)
                return self.state
        raise KilnError(f"the files in {self._folder.path} keep changing during their upload.", "")

    def _push_complete(self, state: FolderState, is_last: bool) -> dict[str, File]:
        """Returns the files that are held back."""
        began, stamp = time.monotonic(), self._stamp()
        files = state.local_files(self._folder)
        self.left_out = sorted(path for path, file in files.items() if file.link and not leads_inside(path, file.link))
        files = {path: file for path, file in files.items() if path not in self.left_out}
        changed, is_due = state.changed_among(files), is_last or began > self._logs_due_at
        logs = set(filter(is_log, changed))
        work, keeps_deleted = changed - logs, False
        if state.kind != STUDY_KIND:  # a study writes every file atomically
            attempts = Attempts.of(self._folder).crashed(self._folder) if is_last else Attempts.of(self._folder)
            work = Completeness(self._folder, files, attempts).complete_among(work)
            work = without_dangling_links(work, files, {*state.files, *logs})
            keeps_deleted = not (is_last and self._folder.summary().get("status") == "done")
        kept = still_needed(state.files, files, work) if keeps_deleted else state.files.keys() & files.keys()
        if work or (is_due and (logs or kept != state.files.keys())):
            new = work | {path for path in logs if is_due or files[path].size < PART_BYTES}
            uploaded = self._upload(state, {path: files[path] for path in new}, stamp, is_last=is_last)
            unfinished = {path: entry for path, entry in state.unfinished.items() if path not in work}
            self._commit(state, {path: state.files[path] for path in kept} | uploaded, unfinished)
            seconds = time.monotonic() - began
            if is_due:
                self._logs_due_at = time.monotonic() + max(_SECONDS_BETWEEN_LOGS, 0 if work else 10 * seconds)
            if sent := sum(files[path].size for path in work):
                record_upload_rate(self._folder, sent, seconds, keep_largest=True)
        return {path: files[path] for path in changed - logs - work}

    def _push_unfinished(self, state: FolderState, files: dict[str, File]) -> None:
        """They may be complete after all, and the machine may be about to go."""
        new = {path: file for path, file in files.items() if getattr(state.unfinished.get(path), "file", 0) != file}
        if new := {path: file for path, file in new.items() if not file.link}:
            kept = {path: entry for path, entry in state.unfinished.items() if path in files}
            self._commit(state, state.files, kept | self._upload(state, new, self._stamp(), is_last=True, as_is=True))

    def _upload(
        self, state: FolderState, files: dict[str, File], stamp: object, *, is_last: bool, as_is: bool = False
    ) -> Entries:
        self._require_lead(state, Archive(self._bucket, state.generation))
        missing = {path: file for path, file in files.items() if (path, file) not in self._uploaded}
        prefix = f"{prefix_of(state.generation)}{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        work = self._folder.path / SYNC_WORK
        with tempfile.TemporaryDirectory(prefix=OUTGOING, dir=work, ignore_cleanup_errors=True) as held:
            for path, file in sorted(missing.items(), key=lambda each: is_log(each[0])):
                if not file.link:
                    self._hold(path, file, Path(held, path), is_final=is_last or state.kind == STUDY_KIND, as_is=as_is)
            if self._stamp() != stamp:
                raise _Changed

            def send(path: str) -> None:
                key = f"{prefix}/{_as_key(path)}"
                self._uploaded[path, files[path]] = self._send(Path(held, path), files[path], key, as_is=as_is)

            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                list(pool.map(send, missing))
        return {path: self._uploaded[path, file] for path, file in files.items()}

    def _hold(self, path: str, file: File, held: Path, *, is_final: bool, as_is: bool) -> None:
        """A hard link survives the file's deletion, and a copy also survives its being overwritten."""
        source = self._folder.path / path
        held.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path == STUDY_STORE:
                with closing(sqlite3.connect(source)) as database, closing(sqlite3.connect(held)) as copy:
                    database.backup(copy)
            elif (is_log(path) or not (is_final or checkpoint_of(path))) and not _is_short_of_space(held.parent, file):
                shutil.copy(source, held)
            else:
                link_or_copy(source, held)
            is_same = as_is or is_log(path) or File.at(source) == file
        except FileNotFoundError:
            is_same = False
        if not is_same:
            raise _Changed

    def _send(self, held: Path, file: File, key: str, *, as_is: bool) -> Entry:
        if file.link:
            return Entry(link=file.link, size=file.size, mtime_ns=file.mtime_ns)
        before, sha256 = File.at(held), digest_of(held)
        self._bucket.upload(held, key, self._on_bytes)
        is_rewritten = File.at(held) != before or (held.stat().st_nlink > 1 and before != file)
        if is_rewritten and not as_is:
            raise _Changed
        entry = Entry(key=key, bytes=before.size, sha256=sha256, size=file.size, mtime_ns=file.mtime_ns)
        return replace(entry, is_executable=os.access(held, os.X_OK))

    def _commit(self, state: FolderState, files: Entries, unfinished: Entries) -> None:
        archive = Archive(self._bucket, state.generation)
        self._require_lead(state, archive)
        self._uploaded = {}
        if lost := [path for path, entry in files.items() if not archive.holds(entry)]:
            self.state, self._losses = replace(state, files=_without(state.files, lost)), self._losses + 1
            if self._losses >= _MOST_LOSSES:
                cause = f"{self._bucket.address} does not list {lost[0]} after it was uploaded."
                raise Taken(cause, "check what else deletes objects there, or use another --sync URL.")
            raise _Changed
        self._losses = 0
        unfinished = {path: entry for path, entry in unfinished.items() if archive.holds(entry)}
        number = max((save.number for save in archive.saves), default=0) + 1
        save, index = Save(state.generation, number, state.writer, self._bucket), Index(state.kind, files, unfinished)
        save.write(index)
        self.state = replace(state, seen=save.key, files=files, unfinished=unfinished)
        with suppress(OSError):  # on a full disk, the next start finds that it has these files
            self.state.write(self._folder)
        with suppress(KilnError):  # the next upload tidies up
            try:
                archive.prune(save, index, has_new_work=work_in(files) != work_in(state.files))
            except InputError as refusal:
                self.untidy = refusal.cause

    def _require_lead(self, state: FolderState, archive: Archive) -> None:
        for save in archive.saves[-1:]:
            with suppress(Gone):
                is_known = save.key == state.seen or save.writer == state.writer
                if not is_known and work_in(save.index.files) != work_in(state.files):
                    cause = f"another machine has uploaded newer files to {self._bucket.address}, so this one does not."
                    raise Taken(cause, "stop one of the two runs. The same command resumes from the bucket's files.")

    def _stamp(self) -> list[File]:
        """Changes when an attempt or a trial begins or ends. A save must not span that."""
        return [File.at(path) for name in (ATTEMPTS, STUDY_STORE) if (path := self._folder.path / name).exists()]


def _as_key(path: str) -> str:
    """Servers and libraries give other characters a meaning. The index has the real path."""
    return "".join(
        each if each.isalnum() or each in "/._=-" else quote(os.fsencode(each), safe="").replace("%", "+")
        for each in path
    )


def _without(entries: Entries, paths: Collection[str]) -> Entries:
    units = {checkpoint_of(path) or path for path in paths}
    return {path: entry for path, entry in entries.items() if (checkpoint_of(path) or path) not in units}


def _is_short_of_space(folder: Path, file: File) -> bool:
    """A copy must leave room for the command's next checkpoint."""
    return shutil.disk_usage(folder).free < 4 * file.size
