"""Brings a folder up to the bucket's newest intact save. What the folder has not uploaded is never lost."""

import hashlib
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kiln.checkpoints import digest_of
from kiln.errors import Finding, InputError, KilnError, print_stderr
from kiln.run_files import FRESH, LOG, SYNC_WORK, UNFINISHED
from kiln.rundir.completeness import File, Files, checkpoint_of, is_aside, is_log, is_weights, series_of, superseded
from kiln.rundir.records import KINDS, RunRecord
from kiln.storage import Bucket, Download, ObjectMissingError, below, download
from kiln.sync.manifest import Archive, Entries, Entry, Manifest, Save, SyncState, files_of


def restore(
    record: RunRecord,
    archive: Archive,
    saves: list[Save],
    state: SyncState | None,
    *,
    allow_changes: bool = False,
    with_checkpoints: bool = True,
) -> SyncState:
    """`saves` are those to choose from. Only a finished run of `train`'s own loop can do without its checkpoints."""
    address = archive.bucket.address
    own = state or SyncState.new(record, address)
    saves = [save for save in saves if save.generation >= own.generation]
    for save in reversed(saves):
        try:
            theirs = archive.manifest(save)
            _require_same_job(
                record, theirs, state, address, allow_changes=allow_changes and save.generation > own.generation
            )
            has_changed = own.seen and record.identity() != own.base.identity and save.writer != own.writer
            if has_changed and save.generation == own.generation and record.step_in(record.files()):
                return own  # this folder has begun the next generation
            if theirs.finished and theirs.step is not None and not with_checkpoints:
                theirs = replace(
                    theirs, files={path: each for path, each in theirs.files.items() if not checkpoint_of(path)}
                )
            seen = archive.saves_of(save.generation)[-1].key
            return replace(
                _restore(record, archive, save, theirs, own), seen=seen, fresh=record.folder.read(FRESH)
            ).write(record)
        except ObjectMissingError as fault:
            _warn(f"{address}/{save.key} is damaged, and is skipped: {fault.cause.rstrip('.')}.")
    if saves:  # what is left of them may still be of use to the user, so they are not pruned
        return replace(SyncState.new(record, address), generation=archive.last_generation + 1)
    return own


def pull_save(
    folder: Path, bucket: Bucket, *, generation: int | None, with_checkpoints: bool
) -> tuple[RunRecord, Manifest]:
    """Only reads the bucket. The files that nothing resumes from go to unfinished/."""
    archive, address, manifests = Archive(bucket), bucket.address, {}
    if not (saves := archive.saves_of(generation) if generation else archive.saves):
        which = f"generation {generation}" if generation else "run"
        raise InputError(f"there is no {which} at {address}.", "give exactly the URL that train was given as --sync.")
    for save in saves:
        with suppress(ObjectMissingError):
            manifests[save] = archive.manifest(save)
    damaged = InputError(f"no save at {address} is intact.", "resume on the machine that uploaded them.")
    if not manifests:
        raise damaged
    last, newest = max(manifests.items())
    finished = [
        save.generation for save, each in manifests.items() if each.finished and save.generation < last.generation
    ]
    if finished and newest.step == 0 and not newest.finished:
        cause = f"at {address}, generation {finished[-1]} is finished, and {last.generation} is not past its start."
        raise InputError(cause, f"add --generation {finished[-1]}.")
    if saves[0].generation < last.generation:
        ended = f", and {finished[-1]} is finished" if finished else ""
        print_stderr(f"this is generation {last.generation}{ended}; --generation N downloads an earlier one")
    record = KINDS[newest.kind](folder)
    with record.folder.claimed():
        record.open()
        if (state := SyncState.of(record, address)) and state.generation > last.generation:
            raise InputError(f"{folder} holds a later generation.", "give another folder.")
        record.drop_damaged()
        manifest = restore(record, archive, saves, state, with_checkpoints=with_checkpoints).base
        if not manifest.files:
            raise damaged
        apart = record.path / UNFINISHED
        missing = {
            path: each
            for path, each in manifest.unfinished.items()
            if not (_has(apart / path, each) or _has(folder / path, each))
        }
        _move_in(_download(record, archive, missing), apart, missing)
    return record, manifest


def repair(record: RunRecord, archive: Archive, state: SyncState) -> None:
    """Before a restart, replaces the files that the crash has left half-overwritten."""
    saved, local = state.base.files, record.files(state.base.files)
    if broken := {path: saved[path] for path in _broken(record, local, saved)}:
        try:
            incoming = _download(record, archive, broken)
        except KilnError as error:
            print_stderr(Finding("sync", "warning", f"{min(broken)} may be half-written: {error.cause}", error.fix))
            return
        aside = record.folder.move_aside(sorted(broken))
        _move_in(incoming, record.path, broken)
        print_stderr(f"{', '.join(sorted(broken))} may be half-written: moved to {aside}, and replaced from the bucket")


def _require_same_job(
    record: RunRecord, theirs: Manifest, state: SyncState | None, address: str, *, allow_changes: bool
) -> None:
    """Fails before anything is moved: at this point it is not known which of two runs the command means."""
    if theirs.kind != record.kind:
        raise InputError(f"{address} holds {KINDS[theirs.kind].description}.", "use another --sync URL.")
    if theirs.step is None:
        difference = "this folder has never been synced with it" if not state and record.exists() else None
    else:
        is_own_line = state and state.base.identity == theirs.identity
        difference = (
            record.difference_from(theirs.identity) if theirs.step and not (allow_changes or is_own_line) else None
        )
    if difference:
        cause = f"{address} holds a different run from the one in {record.path}: {difference}."
        raise InputError(cause, "use another folder for the bucket's run, or another URL for the local one.")


class _Comparison:
    """Of a folder's files, the save that it last synced with, and the save to restore."""

    def __init__(self, record: RunRecord, base: Manifest, theirs: Manifest, *, has_diverged: bool) -> None:
        """`has_diverged` says that `theirs` is of a later generation, which the folder's own changes do not fit."""
        self._record, self._base, self._theirs, self._has_diverged = record, base, theirs, has_diverged
        self.local = record.files(base.files)
        self.uploaded = {path for path, entry in base.files.items() if self.local.get(path) == entry.file}
        self._changed_there = {
            path
            for path, entry in theirs.files.items()
            if path not in base.files or base.files[path].content != entry.content
        }
        self.missing = {path for path in theirs.files if not os.path.lexists(record.path / path)}
        self.differing = {
            path
            for path, entry in theirs.files.items()
            if path not in self.missing
            and (path in self._changed_there if path in self.uploaded else not _has(record.path / path, entry))
        }

    def merge(self) -> tuple[set[str], set[str]]:
        """The files to download, and the local ones that do not fit them."""
        record, local = self._record, self.local
        taken = self.differing if self._has_diverged else self.differing & self._changed_there
        taken = taken | (self.differing & _broken(record, local, self._theirs.files)) | self.missing
        if deleted := self.missing - self._changed_there:  # one that the command has replaced is not brought back
            saved = files_of(self._base.files)
            taken -= superseded(
                deleted, record.complete_files(local.keys() - self.uploaded, local, saved, is_over=True)
            )
        # A checkpoint comes as a whole, and so do weights files that lie side by side.
        checkpoints = set(filter(None, map(checkpoint_of, taken)))
        folders = {os.path.split(path)[0] for path in taken & self.missing if is_weights(path)}
        taken |= {
            path
            for path in self.differing
            if checkpoint_of(path) in checkpoints or (is_weights(path) and os.path.split(path)[0] in folders)
        }
        own = {path for path in local.keys() - self._theirs.files.keys() - {LOG} if not is_aside(path)}
        if self._has_diverged:
            return taken, own if self._base.finished else own - self.uploaded
        return taken, {path for path in own if checkpoint_of(path) in checkpoints}

    def choose(self) -> tuple[set[str], bool]:
        """For a job whose files only fit together: those to download, and whether they replace all of its own."""
        record, theirs = self._record, self._theirs
        here = Manifest(kind=record.kind, step=record.step_in(self.local), finished=record.is_finished())
        is_behind = theirs.work() != self._base.work() if theirs.step is None else theirs.position > here.position
        if self._has_diverged or is_behind or not record.exists():
            return set(theirs.files), True
        return self.missing if here.position == theirs.position and all(map(is_log, self.differing)) else set(), False


def _restore(record: RunRecord, archive: Archive, save: Save, theirs: Manifest, state: SyncState) -> SyncState:
    is_own = save.writer == state.writer  # a kill may have come between its last upload and the record of that
    base = theirs if is_own else state.base
    is_later = bool(state.seen) and save.generation > state.generation and not is_own
    has_diverged = is_later and (not record.merges or base.finished or theirs.origin != base.origin)
    found, foreign, is_replaced = _Comparison(record, base, theirs, has_diverged=has_diverged), set[str](), False
    if record.merges:
        taken, foreign = found.merge()
    else:
        taken, is_replaced = found.choose()
    wanted = {path: theirs.files[path] for path in taken}
    incoming = _download(record, archive, wanted, may_skip=True)

    if wanted:
        left = replace(base, files={path: base.files[path] for path in found.uploaded})
        replace(state, base=left, is_incomplete=True).write(record)
    unsent_log = _unsent_log(record, base) if LOG in wanted else b""
    # An uploaded file may go, unless it is a finished run's or the bucket has lost it.
    spare = {path for path in found.uploaded if not is_later or (not base.finished and archive.holds(base.files[path]))}
    if is_replaced:
        aside = record.make_room(wanted)
    else:
        displaced = sorted({*foreign, *wanted} - found.missing - spare - {LOG})
        aside = record.folder.move_aside(displaced) if displaced else None
        if record.merges:  # the command has deleted them, on another machine
            record.folder.remove(sorted(spare - theirs.files.keys() - {LOG}))
    if aside:
        print_stderr(f"this folder's files that differ from those at {state.address} were moved to {aside}")
    _move_in(incoming, record.path, wanted, last=record.status_file)

    files = {path: entry for path, entry in theirs.files.items() if path in wanted or path not in taken}
    for path, entry in files.items():
        if not entry.link and (path in wanted or not (path in found.differing or path in found.missing)):
            file = found.local[path] if path in found.local and path not in wanted else File.at(record.path / path)
            files[path] = entry._replace(size=file.size, mtime_ns=file.mtime_ns)
    if unsent_log:
        with (record.path / LOG).open("ab") as log:
            log.write(unsent_log)
    state = replace(state, is_restored=state.is_restored or is_replaced, is_incomplete=False)
    return replace(state, generation=save.generation, base=replace(theirs, files=files))


def _broken(record: RunRecord, local: Files, saved: Entries) -> set[str]:
    """The saved files that have since been rewritten in part."""
    changed = {
        path for path, file in local.items() if not is_log(path) and (path not in saved or saved[path].file != file)
    }
    return (changed - record.complete_files(changed, local, files_of(saved), is_over=True)) & saved.keys()


def _unsent_log(record: RunRecord, base: Manifest) -> bytes:
    with suppress(OSError), (record.path / LOG).open("rb") as log:
        log.seek(base.files[LOG].size if LOG in base.files else 0)
        return log.read()
    return b""


def _has(path: Path, entry: Entry) -> bool:
    if entry.link or not path.is_file():
        return bool(entry.link) and path.is_symlink() and path.resolve() == (path.parent / str(entry.link)).resolve()
    file = File.at(path)
    return file == entry.file or (file.size == entry.bytes and digest_of(path) == entry.sha256)


def _download(record: RunRecord, archive: Archive, entries: Entries, *, may_skip: bool = False) -> Path:
    """With `may_skip`, a damaged checkpoint that is not the newest is dropped from `entries`."""
    incoming, address = record.path / SYNC_WORK / "incoming", archive.bucket.address
    held = {path: entry for path, entry in entries.items() if not entry.link and archive.holds(entry)}
    wanted = [
        Download(key, archive.listing[key], _staged(incoming, key)) for key in {entry.key for entry in held.values()}
    ]
    fix = "free some space, or put the run's folder on a larger disk."
    download(archive.bucket, wanted, incoming.with_name("partial"), what=f"the run from {address}", fix=fix)
    series = defaultdict(list)
    for checkpoint in filter(None, set(map(checkpoint_of, entries))):
        series[series_of(checkpoint).removesuffix("-validated")].append(checkpoint)
    older = {
        each
        for found in series.values()
        for each in sorted(found, key=lambda name: (len(name.removesuffix("-validated")), name))[:-1]
    }
    for path, entry in list(entries.items()):
        if entry.link or path not in entries or (path in held and _digest_of(incoming, entry) == entry.sha256):
            continue
        _staged(incoming, entry.key).unlink(missing_ok=True)
        if not may_skip or (checkpoint := checkpoint_of(path) or "") not in older:
            raise ObjectMissingError(f"{path} is missing or fails its checksum", "")
        _warn(f"the older checkpoint {checkpoint} is damaged at {address}, and is skipped.")
        for each in [each for each in entries if checkpoint_of(each) == checkpoint]:
            del entries[each]
    return incoming


def _staged(incoming: Path, key: str) -> Path:
    return incoming / hashlib.sha256(key.encode()).hexdigest()


def _unpacked(incoming: Path, entry: Entry) -> bytes:
    with _staged(incoming, entry.key).open("rb") as pack:
        pack.seek(entry.offset or 0)
        return pack.read(entry.bytes)


def _digest_of(incoming: Path, entry: Entry) -> str | None:
    with suppress(FileNotFoundError):
        is_packed = entry.offset is not None
        return (
            hashlib.sha256(_unpacked(incoming, entry)).hexdigest()
            if is_packed
            else digest_of(_staged(incoming, entry.key))
        )
    return None


def _move_in(incoming: Path, folder: Path, entries: Entries, last: str = "") -> None:
    """Checkpoints and then the file `last` come at the end, so that after a kill the folder is behind the save."""
    for path in sorted(entries, key=lambda path: (path == last, bool(checkpoint_of(path)), path)):
        entry, target = entries[path], below(folder, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if entry.link:
            # So any link that leads out of the folder is the user's own, and may be written through.
            parent = target.parent.resolve()
            if not Path(place := os.path.normpath(parent / entry.link)).is_relative_to(folder.resolve()):
                continue
            target.unlink(missing_ok=True)
            target.symlink_to(os.path.relpath(place, parent))
            continue
        staged = _staged(incoming, entry.key)
        if entry.offset is not None:
            content, staged = _unpacked(incoming, entry), incoming / "unpacked"
            staged.write_bytes(content)
        if entry.mode is not None:
            staged.chmod(entry.mode & 0o777)
        if entry.mtime_ns:  # libraries find the newest checkpoint by it
            os.utime(staged, ns=(entry.mtime_ns, entry.mtime_ns))
        shutil.move(staged, target)  # a folder may be a link to another disk
    shutil.rmtree(incoming, ignore_errors=True)


def _warn(cause: str) -> None:
    print_stderr(Finding("sync", "warning", cause, "if this recurs, check what else writes to the bucket."))
