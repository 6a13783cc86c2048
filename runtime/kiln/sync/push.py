"""Uploads the complete files that have changed in a folder, as its next save."""

import math
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kiln.checkpoints.directory import digest_of
from kiln.errors import InputError, KilnError
from kiln.run_files import EVENTS, FRESH, LOG
from kiln.rundir.records import RunRecord
from kiln.rundir.secrets import Secrets
from kiln.rundir.upload_rate import record_upload_rate
from kiln.rundir.written_files import Files, checkpoint_of, is_aside, is_log, is_weights, may_hold_state
from kiln.storage.bucket import PART_BYTES, Bucket, ObjectMissingError, Unreachable
from kiln.sync.manifest import Archive, Entries, Manifest, Save, SyncState, files_of, prefix_of
from kiln.sync.upload import FolderChanged, Uploader

_SECONDS_BETWEEN_LOGS = 60
_TRIES = 10


class SyncConflictError(KilnError):
    """The bucket cannot take this folder's files. Retrying does not help."""


class _Behind(Exception):
    """Another machine has come further with the same run."""


class Pusher:
    def __init__(
        self, record: RunRecord, bucket: Bucket, state: SyncState, secrets: Secrets, on_bytes: Callable[[int], None]
    ) -> None:
        self._record, self.bucket, self.state = record, bucket, state
        self.uploader = Uploader(record.path, secrets, on_bytes)
        self._archive: Archive | None = None
        self._logs_due_at = -math.inf
        self.waits_for_fresh = False
        """The earlier run is still in the folder, and must not be taken for the new one."""
        self.step_ahead: int | None = None
        """Of a newer save from another machine."""
        self.prune_error: str | None = None

    def push(self, *, is_last: bool = False) -> None:
        """`is_last` says that nothing writes any more. Then every file is in the bucket afterwards, or it raises."""
        for _ in range(_TRIES):
            if not self._record.exists() or (self.waits_for_fresh and not self.state.has_started_over(self._record)):
                return
            self.waits_for_fresh, self.step_ahead = False, None
            with suppress(FolderChanged):
                with suppress(_Behind):
                    self._push(is_last)
                break
        else:
            raise KilnError(f"the files in {self._record.path} keep changing during their upload.", "")
        for path, why in self.uploader.unreadable.items() if is_last else ():
            if os.path.lexists(self._record.path / path):
                raise SyncConflictError(f"{path} cannot be uploaded: {why}.", "make it readable, and run this again.")

    def _push(self, is_last: bool) -> None:
        record, began, stamp = self._record, time.monotonic(), self._record.stamp()
        is_finished, identity, fresh = record.is_finished(), record.identity(), record.folder.read(FRESH)
        is_new = self.state.has_started_over(record)
        base = Manifest(kind=record.kind) if is_new else self.state.base
        files = record.files(base.files)
        saved, apart = self._still_saved(base.files, files, is_last), self._still_saved(base.unfinished, files, is_last)
        is_last |= is_finished
        changed = {path for path, file in files.items() if path not in saved or saved[path].file != file}
        # A pull has put these into unfinished/.
        pulled = {entry.file for entry in apart.values()}
        changed -= {path for path in changed if is_aside(path) and files[path] in pulled}
        logs = set(filter(is_log, changed))
        work = record.complete_files(changed - logs, files, files_of(saved), is_over=is_last)
        work = _without_dangling_links(work, files, {*saved, *logs})
        incomplete = {path for path in changed - logs - work if is_last and not files[path].link}
        incomplete -= {path for path, entry in apart.items() if files.get(path) == entry.file}
        keeps_deleted = record.keeps_deleted and not (is_finished or base.finished)
        kept = _still_needed(saved, files, work) if keeps_deleted else saved.keys() & files.keys()
        is_due = is_last or began > self._logs_due_at
        if base.finished and is_finished:  # deleting a finished run's files here does not change the run
            has_news = bool(work or incomplete or logs - {LOG})
        else:
            has_news = bool(work or incomplete or (is_due and (logs or kept != base.files.keys())))
        if not has_news:
            if not is_new and any(entry != base.files[path] for path, entry in saved.items()):
                self.state = replace(self.state, base=replace(base, files=base.files | saved)).write(record)
            return

        new = work | {path for path in logs if is_due or path == EVENTS or files[path].size < PART_BYTES}
        manifest = Manifest(kind=record.kind, identity=identity, step=record.step_in(kept | new), finished=is_finished)
        own = prefix_of(self.state.generation)
        replaced = {
            path: entry.file
            for path, entry in saved.items()
            if entry.key.startswith(own) and (path in new or path not in kept)
        }
        destroys = record.destroys(replaced, work)
        generation = self._generation_for(manifest, is_new=is_new, destroys=destroys)
        if is_finished:  # so that it needs no object of an earlier generation, which the user may delete
            new |= {path for path in kept - changed if not saved[path].key.startswith(prefix_of(generation))}

        def require_same() -> None:
            if record.stamp() != stamp:
                raise FolderChanged

        wanted = {path: files[path] for path in new | incomplete}
        sent = self.uploader.upload(self.bucket, prefix_of(generation), wanted, require_same, is_last=is_last)
        if self._generation_for(manifest, is_new=is_new, destroys=destroys) != generation:
            self.uploader.sent = {}
            raise FolderChanged
        manifest = replace(
            manifest,
            origin=base.origin if self.state.seen and not is_new else generation,
            files={path: saved[path] for path in kept} | {path: sent[path] for path in new & sent.keys()},
            unfinished={path: entry for path, entry in apart.items() if path not in work}
            | {path: sent[path] for path in incomplete & sent.keys()},
        )
        if manifest != base:
            self._commit(replace(self.state, generation=generation, fresh=fresh, is_restored=False), manifest)
        seconds = time.monotonic() - began
        if is_due:
            self._logs_due_at = time.monotonic() + max(_SECONDS_BETWEEN_LOGS, 0 if work else 10 * seconds)
        if sent_bytes := sum(files[path].size for path in work if may_hold_state(path)):
            record_upload_rate(record.folder, sent_bytes, seconds)

    def _still_saved(self, entries: Entries, files: Files, is_last: bool) -> Entries:
        """A file that was written again as it was has not changed. At the end, the bucket is asked what it has lost."""
        if is_last and entries:
            with suppress(Unreachable, InputError):  # what was uploaded counts while the bucket is down
                archive = self._refreshed()
                entries = _without(entries, [path for path, entry in entries.items() if not archive.holds(entry)])
        same = {}
        for path, entry in entries.items():
            file = files.get(path)
            if file and file != entry.file and not file.link and file.size == entry.bytes < PART_BYTES:
                with suppress(OSError):
                    if digest_of(self._record.path / path) == entry.sha256:
                        same[path] = entry._replace(size=file.size, mtime_ns=file.mtime_ns)
        return entries | same

    def _generation_for(self, manifest: Manifest, *, is_new: bool, destroys: bool) -> int:
        archive, state = self._refreshed(), self.state
        if is_new:
            return max(archive.last_generation, state.generation if state.seen else 0) + 1
        generation = state.generation
        is_closed = state.seen and (state.base.is_final or state.base.identity != manifest.identity)
        if is_closed or (destroys and self._leads(archive, generation, manifest)):
            generation += 1
        return generation if self._leads(archive, generation, manifest) else archive.last_generation + 1

    def _leads(self, archive: Archive, generation: int, manifest: Manifest) -> bool:
        """False if this run has finished beside another machine, and needs a generation of its own."""
        state, address = self.state, self.bucket.address
        for save in archive.saves_of(generation)[-1:]:
            with suppress(ObjectMissingError):
                if save.key == state.seen or (save.writer == state.writer and not archive.manifest(save).finished):
                    return True
                theirs = archive.manifest(save)
                if (
                    theirs.kind == manifest.kind
                    and not theirs.finished
                    and (theirs.step == 0 or theirs.work() == state.base.work())
                ):
                    return True
                if (theirs.kind, theirs.identity) != (manifest.kind, manifest.identity):
                    cause = f"{address} now holds a different run, from another machine."
                    raise SyncConflictError(cause, "stop this run, and resume it with another --sync URL.")
                if manifest.finished:
                    return False
                if manifest.step is None:
                    cause = f"another machine has uploaded newer files to {address}, so this one does not."
                    raise SyncConflictError(
                        cause, "stop one of the two runs. The same command resumes from the bucket's files."
                    )
                if theirs.position >= manifest.position:
                    self.step_ahead = theirs.step
                    raise _Behind
        return True

    def _commit(self, state: SyncState, manifest: Manifest) -> None:
        assert self._archive
        archive, earlier, self.uploader.sent = self._archive, self.state.base, {}
        if lost := [path for path, entry in (manifest.unfinished | manifest.files).items() if not archive.holds(entry)]:
            base = replace(earlier, files=_without(earlier.files, lost), unfinished=_without(earlier.unfinished, lost))
            if base == earlier:
                raise KilnError(f"{self.bucket.address} does not list {lost[0]} after it was uploaded.", "")
            self.state = replace(self.state, base=base)
            raise FolderChanged
        number = max([0, *(save.number for save in archive.saves_of(state.generation))]) + 1
        archive.write(save := Save.new(state.generation, number, state.writer), manifest)
        self.state = replace(state, seen=save.key, base=manifest).write(self._record)
        with suppress(KilnError):  # the next upload tidies up
            try:
                archive.prune(save, manifest, has_new_work=manifest.checkpoints() != earlier.checkpoints())
            except InputError as refusal:
                self.prune_error = refusal.cause

    def _refreshed(self) -> Archive:
        if self._archive and self._archive.bucket is self.bucket:
            self._archive.refresh()
        else:
            self._archive = Archive(self.bucket)
        return self._archive


def _still_needed(saved: Entries, files: Files, new: Collection[str]) -> set[str]:
    """A job deletes an old checkpoint before the new one is uploaded. So it stays, until another takes its place."""

    def place_of(path: str) -> tuple[str, bool] | None:
        if checkpoint := checkpoint_of(path):
            return os.path.split(checkpoint)[0], True
        return (os.path.split(path)[0], False) if is_weights(path) else None

    deleted = saved.keys() - files.keys()
    taken = {None, *map(place_of, new if deleted else ())}
    # A checkpoint that is being deleted does not stay in part.
    partial = set(map(checkpoint_of, files if deleted else ())) - {None, *map(checkpoint_of, new if deleted else ())}
    return saved.keys() - {path for path in deleted if checkpoint_of(path) not in partial and place_of(path) in taken}


def _without_dangling_links(new: set[str], files: Files, saved: set[str]) -> set[str]:
    """A link such as last.ckpt waits for what it points to."""
    links = {path: os.path.normpath(Path(path).parent / link) for path in new if (link := files[path].link)}
    known = {str(each) for path in (new | saved if links else ()) for each in (path, *Path(path).parents)}
    return new - {path for path, target in links.items() if target not in known}


def _without(entries: Entries, paths: Collection[str]) -> Entries:
    units = {checkpoint_of(path) or path for path in paths}
    return (
        {path: entry for path, entry in entries.items() if (checkpoint_of(path) or path) not in units}
        if units
        else entries
    )
