"""Restores the newest intact save into a run folder, if the save is ahead of the folder."""

import os
import secrets
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kiln.checkpoints.directory import CheckpointDir, digest_of
from kiln.errors import InputError, print_stderr
from kiln.jobs.sync.archive import Archive, Position, Save, Stage
from kiln.jobs.sync.folder.archive import Archive as FolderArchive
from kiln.jobs.sync.push import OUTGOING
from kiln.ownership import files_below, own_paths, require_free
from kiln.run_files import CHECKPOINTS, IDENTITY, LOG, MODEL, SETTINGS, STUDY, SUMMARY, SYNC, SYNC_WORK
from kiln.rundir.folder import RunFolder
from kiln.rundir.generation import SyncState, stage_sync_state
from kiln.rundir.identity import differences
from kiln.storage.bucket import Bucket, Gone, Unreachable
from kiln.storage.download import Wanted, below, download
from kiln.system.checks.finding import Finding


def catch_up(folder: RunFolder, bucket: Bucket, *, fresh: bool, allow_changes: bool = False) -> None:
    """Call it before training starts, with the folder claimed."""
    _require_run_folder(folder)
    drop_outgoing(folder)
    sync_state = SyncState.of(folder, bucket.address)
    try:
        require_writable(bucket)
    except Unreachable as error:
        # Without a local checkpoint, training might repeat paid work that is already in the bucket.
        if fresh or not sync_state or not CheckpointDir(folder.path / CHECKPOINTS).names():
            raise
        stage_sync_state(folder, sync_state)
        print_stderr(Finding("sync", "warning", error.cause, "training resumes from this machine's checkpoint."))
        return
    if not sync_state and FolderArchive(bucket).saves:
        raise InputError(f"{bucket.address} holds a command's run or a study.", "use another --sync URL.")
    if fresh:
        last = max(Archive(bucket, []).last_generation, sync_state.generation if sync_state else 0)
        stage_sync_state(folder, SyncState(address=bucket.address, generation=last + 1, identity=None))
    else:
        # A damaged local checkpoint must not count as being as new as the bucket's copy.
        checkpoints = CheckpointDir(folder.path / CHECKPOINTS)
        next(
            checkpoints.whole(
                checkpoints.names(), lambda found: print_stderr(Finding("sync", "warning", found.cause, found.fix))
            ),
            None,
        )
        stage_sync_state(folder, restore_newest(folder, bucket, allow_changes=allow_changes))


def drop_outgoing(folder: RunFolder) -> None:
    for left in (folder.path / SYNC_WORK).glob(f"{OUTGOING}*"):
        shutil.rmtree(left, ignore_errors=True)


def require_writable(bucket: Bucket) -> None:
    bucket.write(name := f".kiln-probe-{secrets.token_hex(4)}", b"?")
    with suppress(InputError):  # credentials without delete permission are enough to sync
        bucket.delete(name)


def restore_newest(
    folder: RunFolder,
    bucket: Bucket,
    *,
    with_checkpoints: bool = True,
    allow_changes: bool = False,
    generation: int | None = None,
) -> SyncState:
    """Returns the sync state that the folder has or should get. Only a finished run can do without checkpoints."""
    _require_run_folder(folder)
    own = SyncState.of(folder, bucket.address)
    damaged = list(own.damaged) if own else []
    sync_state = own or SyncState(address=bucket.address, generation=1, identity=None)
    while (archive := Archive(bucket, damaged, generation)).saves:
        save = archive.saves[-1]
        try:
            theirs = SyncState(
                address=bucket.address, generation=save.position.generation, identity=save.index["identity"]
            )
            _require_same_run(save, folder, own, allow_changes=allow_changes)
            if _is_ahead(save, folder, own) and (with_checkpoints or not own or own.restored != save.name):
                sync_state = replace(theirs, restored=save.name, damaged=damaged)
                _restore(save, archive, folder, sync_state, with_checkpoints or save.position.stage != Stage.DONE)
                return sync_state
            sync_state = own or theirs
            break
        except Gone as fault:
            damaged.append(save.name)
            if any(each.name == save.name for each in Archive(bucket, []).saves):  # or a running machine has pruned it
                cause = f"{bucket.address}/{save.name} is damaged, and is skipped: {fault.cause.rstrip('.')}."
                print_stderr(Finding("sync", "warning", cause, "if this recurs, check what else writes to the bucket."))
    sync_state = replace(
        sync_state,
        damaged=damaged,
        generation=sync_state.generation if own or archive.saves else max(1, archive.last_generation),
    )
    if own:
        sync_state.write(folder)
    return sync_state


def _require_run_folder(folder: RunFolder) -> None:
    require_free(folder.path)
    if folder.read(STUDY):
        raise InputError(f"{folder.path} holds a study of kiln tune.", "give another folder.")


def _require_same_run(save: Save, folder: RunFolder, own: SyncState | None, *, allow_changes: bool) -> None:
    """Fails before anything is moved: at this point it is not known which of two runs the command means."""
    if not (CheckpointDir(folder.path / CHECKPOINTS).names() or folder.read(MODEL)):
        return
    changes = differences(save.index["facts"], folder.read(IDENTITY) | {"steps": sys.maxsize})
    if own and own.generation < save.position.generation:
        is_other = bool(changes) and not allow_changes
    elif own:
        is_other = (
            own.generation == save.position.generation
            and own.identity != save.index["identity"]
            and save.position.step > 0
        )
    else:
        is_other = bool(changes) and save.position[1:] != (0, Stage.ENDED)
    if is_other:
        how = "; ".join(changes) or "its length differs"
        cause = f"{save.bucket.address} holds a different run from the one in {folder.path}: {how}."
        raise InputError(cause, "use another folder for the bucket's run, or another URL for the local one.")


def _is_ahead(save: Save, folder: RunFolder, own: SyncState | None) -> bool:
    here = Position.of_folder(folder, own.generation if own else save.position.generation)
    return not folder.read(SETTINGS) or save.position > here


def _restore(save: Save, archive: Archive, folder: RunFolder, sync_state: SyncState, with_checkpoints: bool) -> None:
    work = folder.path / SYNC_WORK
    incoming = work / f"incoming-{save.name.rpartition('/')[2]}"
    for left in set(work.glob("incoming-*")) - {incoming}:
        shutil.rmtree(left)
    files = {path: file for path, file in save.index["files"].items() if with_checkpoints or not _checkpoint_of(path)}
    wanted = [
        Wanted(file["key"], archive.listing[file["key"]], below(incoming, path))
        for path, file in files.items()
        if archive.holds(file)
    ]
    download(
        save.bucket,
        wanted,
        work / "partial",
        what=f"step {save.position.step:,} from {save.bucket.address}",
        fix="free some space, or put the run's folder on a larger disk.",
    )
    newest = max(map(_checkpoint_of, files), default="")
    for path, file in files.items():
        if (incoming / path).is_file() and digest_of(incoming / path) == file["sha256"]:
            continue
        if _checkpoint_of(path) in ("", newest):
            raise Gone(f"{path} is missing or fails its checksum", "")
        if (best := incoming / CHECKPOINTS / _checkpoint_of(path)).exists():
            shutil.rmtree(best)
            cause = f"the best checkpoint, {best.name}, is damaged at {save.bucket.address}."
            print_stderr(
                Finding("sync", "warning", cause, "the run continues, and keeps the best weights that it still has.")
            )
    sync_state.write(RunFolder(incoming))
    _move_in(incoming, folder, save.bucket.address)


def _checkpoint_of(path: str) -> str:
    return path.split("/")[1] if path.startswith(f"{CHECKPOINTS}/") else ""


def _move_in(incoming: Path, folder: RunFolder, address: str) -> None:
    """Ordered so that a kill leaves the folder behind the save, and the next start restores it again."""
    order = {SETTINGS: -3, IDENTITY: -2, SYNC: -1, MODEL: 1, CHECKPOINTS: 2, SUMMARY: 3}
    files = [file for file in files_below(incoming) if not _checkpoint_of(file)]
    files += [str(path.relative_to(incoming)) for path in (incoming / CHECKPOINTS).glob("*")]
    result = set(RunFolder(incoming).read(MODEL).get("files", []))
    own = {*own_paths(folder.path), LOG}
    if clash := next((file for file in files if file not in own and os.path.lexists(folder.path / file)), None):
        cause = f"{folder.path} holds {clash}, which no run wrote, and the run at {address} would overwrite it."
        raise InputError(cause, "give another folder, or move that file away.")
    if aside := folder.set_aside():
        print_stderr(f"{address} is ahead of this folder, whose run was moved to {aside}")
    folder.record(file for file in files if file.partition("/")[0] in result)
    for file in sorted(files, key=lambda file: (order.get(file.partition("/")[0], 0), file)):
        if not os.path.lexists(target := folder.path / file):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(incoming / file, target)
    shutil.rmtree(incoming)
