"""Brings a folder up to the bucket's newest intact save. What the folder has not uploaded is never lost."""

import os
import secrets
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kiln.checkpoints.directory import digest_of
from kiln.errors import InputError, KilnError, print_stderr
from kiln.jobs.sync.archive import holds_run
from kiln.jobs.sync.folder.archive import COMMAND_KIND, STUDY_KIND, Archive, Entries, Entry, Save, work_in
from kiln.jobs.sync.folder.state import FolderState
from kiln.jobs.sync.restore import drop_outgoing, require_writable
from kiln.ownership import is_command_run, is_study
from kiln.run_files import SETTINGS, STUDY_STORE, SYNC_WORK, UNFINISHED
from kiln.rundir.command_folder import Attempts, require_free_for_command
from kiln.rundir.completeness import Completeness
from kiln.rundir.folder import RunFolder
from kiln.rundir.written_files import File, checkpoint_of, is_log, leads_inside
from kiln.storage.bucket import Bucket, Gone, Unreachable
from kiln.storage.download import Wanted, below, download
from kiln.system.checks.finding import Finding


def catch_up_folder(folder: RunFolder, bucket: Bucket, kind: str, *, fresh: bool) -> None:
    """Call it with the folder claimed."""
    drop_outgoing(folder)
    state = FolderState.of(folder, bucket.address)
    try:
        require_writable(bucket)
    except Unreachable as error:
        # An empty folder might repeat paid work that is already in the bucket.
        if fresh or not state or not state.seen:
            raise
        print_stderr(Finding("sync", "warning", error.cause, "the run resumes from this machine's files."))
        return
    if not state and holds_run(bucket):
        raise InputError(f"{bucket.address} holds a run of train's own training loop.", "use another --sync URL.")
    archive = Archive(bucket)
    if fresh:
        last = max((each.generation for each in (*archive.saves, state) if each), default=0)
        FolderState(address=bucket.address, kind=kind, generation=last + 1).write(folder)
    else:
        state = restore_folder(folder, archive, kind)
        replace(state, writer=secrets.token_hex(4)).write(folder)


def restore_folder(folder: RunFolder, archive: Archive, kind: str) -> FolderState:
    address = archive.bucket.address
    state = FolderState.of(folder, address)
    if not state and archive.saves and (is_command_run(folder.path) or is_study(folder.path)):
        cause = f"{address} holds a different run from the one in {folder.path}."
        raise InputError(cause, "use another folder for the bucket's run, or another URL for the local one.")
    state = state or FolderState(address=address, kind=kind)
    saves = [save for save in archive.saves if save.generation >= state.generation]
    for save in reversed(saves):
        try:
            if save.index.kind != kind:
                raise InputError(f"{address} holds a {save.index.kind}, not a {kind}.", "use another --sync URL.")
            seen = next(each.key for each in reversed(saves) if each.generation == save.generation)
            return replace(_restore(folder, archive, save, state), seen=seen).write(folder)
        except Gone as fault:
            cause = f"{address}/{save.key} is damaged, and is skipped: {fault.cause.rstrip('.')}."
            print_stderr(Finding("sync", "warning", cause, "if this recurs, check what else writes to the bucket."))
    return replace(state, generation=saves[-1].generation, seen=saves[-1].key, files={}) if saves else state


def repair_folder(folder: RunFolder, bucket: Bucket) -> None:
    """Before a restart, replaces the files that the crash has left half-overwritten."""
    if not (state := FolderState.of(folder, bucket.address)):
        return
    local = state.local_files(folder)
    if broken := {
        path: state.files[path] for path in _broken(folder, local, state.changed_among(local) & state.files.keys())
    }:
        try:
            incoming = _download(folder, Archive(bucket, state.generation), broken)
        except KilnError as error:
            print_stderr(Finding("sync", "warning", f"{min(broken)} may be half-written: {error.cause}", error.fix))
            return
        aside = folder.move_aside(sorted(broken))
        _move_in(incoming, folder.path, broken)
        print_stderr(f"{', '.join(sorted(broken))} may be half-written: moved to {aside}, and replaced from the bucket")


def _broken(folder: RunFolder, local: dict[str, File], rewritten: set[str]) -> set[str]:
    rewritten = {path for path in rewritten if not is_log(path)}
    return rewritten - Completeness(folder, local, Attempts.of(folder)).complete_among(rewritten)


def pull_folder(folder: RunFolder, archive: Archive) -> FolderState:
    """Also downloads the files that may be half-written, apart from the others."""
    kind = _kind_of(archive)
    if kind == STUDY_KIND:
        require_free_for_study(folder)
    else:
        require_free_for_command(folder)
        Attempts.of(folder).crashed(folder).write(folder)
    state = restore_folder(folder, archive, kind)
    if state.generation > archive.saves[-1].generation:
        raise InputError(f"{folder.path} holds a later generation.", "give another folder.")
    if not state.files:
        raise InputError(f"no save at {state.address} is intact.", "resume on the machine that uploaded them.")
    if missing := {
        path: each for path, each in state.unfinished.items() if not _has(folder.path / UNFINISHED / path, each)
    }:
        _move_in(_download(folder, archive, missing), folder.path / UNFINISHED, missing)
    return state


def require_free_for_study(folder: RunFolder) -> None:
    if is_command_run(folder.path) or folder.read(SETTINGS):
        raise InputError(f"{folder.path} holds a run, not a study.", "use another --out.")


def _kind_of(archive: Archive) -> str:
    for save in reversed(archive.saves):
        with suppress(Gone):
            return save.index.kind
    return COMMAND_KIND


def _restore(folder: RunFolder, archive: Archive, save: Save, state: FolderState) -> FolderState:
    theirs, local = save.index.files, state.local_files(folder)
    base = state.files if state.generation == save.generation else {}
    changed = replace(state, files=base).changed_among(local)
    taken = {path for path, entry in theirs.items() if path not in base or base[path].content != entry.content}
    if state.generation != save.generation or (state.kind == STUDY_KIND and work_in(theirs) != work_in(base)):
        # Nothing of another generation, or of a study that has taken another course, fits the bucket's files.
        taken, foreign = set(theirs), changed - theirs.keys()
    else:
        if state.kind == COMMAND_KIND:
            taken |= _broken(folder, local, changed & theirs.keys())
        checkpoints = set(filter(None, map(checkpoint_of, taken)))
        taken |= {path for path in theirs if checkpoint_of(path) in checkpoints}
        foreign = {path for path in changed - theirs.keys() if checkpoint_of(path) in checkpoints}
    wanted = {path: theirs[path] for path in taken if not _has(folder.path / path, theirs[path])}
    incoming = _download(folder, archive, wanted)

    # Until the end, the folder cannot start without the bucket.
    replace(state, seen=None).write(folder)
    uploaded = local.keys() - changed
    displaced = {*foreign, *wanted, *[f"{STUDY_STORE}-journal"] * (STUDY_STORE in wanted)} - uploaded
    if displaced := {path for path in displaced if os.path.lexists(folder.path / path)}:
        aside = folder.move_aside(sorted(displaced))
        print_stderr(f"this folder's files that differ from those at {state.address} were moved to {aside}")
    _move_in(incoming, folder.path, wanted)
    folder.remove(sorted(uploaded - theirs.keys()))  # the command has deleted them, on another machine
    files = {path: _as_here(theirs[path], folder.path / path) if path in taken else base[path] for path in theirs}
    return replace(state, generation=save.generation, files=files, unfinished=save.index.unfinished)


def _has(path: Path, entry: Entry) -> bool:
    if not (path.is_symlink() or path.is_file()):
        return False
    file = File.at(path)
    if file.link or entry.link:
        return file.link == entry.link
    return file.size == entry.bytes and (file == entry.file or digest_of(path) == entry.sha256)


def _as_here(entry: Entry, path: Path) -> Entry:
    file = File.at(path)
    return replace(entry, size=file.size, mtime_ns=file.mtime_ns)


def _download(folder: RunFolder, archive: Archive, entries: Entries) -> Path:
    incoming = folder.path / SYNC_WORK / "incoming-files"
    if lost := next((path for path, entry in entries.items() if not archive.holds(entry)), None):
        raise Gone(f"{lost} is missing", "")
    objects = {path: entry for path, entry in entries.items() if not entry.link}
    # Named by content, so that an interrupted download is of use for a later save too.
    wanted = {
        each.key: Wanted(each.key, archive.listing[each.key], _staged(incoming, path, each))
        for path, each in objects.items()
    }
    fix = "free some space, or put the run's folder on a larger disk."
    what = f"the run from {archive.bucket.address}"
    download(archive.bucket, list(wanted.values()), incoming.with_name("partial"), what=what, fix=fix)
    for path, entry in objects.items():
        if digest_of(staged := _staged(incoming, path, entry)) != entry.sha256:
            staged.unlink()
            raise Gone(f"{path} fails its checksum", "")
    return incoming


def _staged(incoming: Path, path: str, entry: Entry) -> Path:
    return below(incoming, f"{entry.sha256}/{path}")


def _move_in(incoming: Path, folder: Path, entries: Entries) -> None:
    for path, entry in entries.items():
        target = below(folder, path)
        if not target.parent.resolve().is_relative_to(folder.resolve()) or not leads_inside(path, entry.link or "."):
            raise InputError(f"{target} leads out of {folder}, through a link.", "give another folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        if entry.link:
            target.unlink(missing_ok=True)
            target.symlink_to(entry.link)
        else:
            staged = _staged(incoming, path, entry)
            staged.chmod(staged.stat().st_mode | 0o111 * entry.is_executable)
            os.utime(staged, ns=(entry.mtime_ns, entry.mtime_ns))  # libraries find the newest checkpoint by it
            staged.replace(target)
    shutil.rmtree(incoming, ignore_errors=True)
