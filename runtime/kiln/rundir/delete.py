"""Deletes what torchkiln wrote in a run folder or a study folder, and nothing else."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kiln import run_files as names
from kiln.ownership import has_command_summary, is_command_run, is_own_report, is_run_folder, is_study, own_paths
from kiln.rundir.folder import RunFolder
from kiln.rundir.stop_requests import STOP
from kiln.rundir.upload_rate import RATE_FILE

_IN_SYNC_WORK = (names.SYNC, RATE_FILE, "sent.json", names.SYNCED_FILES, "partial", "incoming-*", "outgoing-*")


def jobs_within(path: Path) -> Iterator[Path]:
    """Its trials, its earlier runs and its dry run; and last, itself."""
    inner = [path / names.DRY_RUN, *(path / names.PREVIOUS).glob("[0-9]*"), *(path / names.TRIALS).glob("[0-9]*")]
    for each in inner if is_run_folder(path) or is_study(path) or is_command_run(path) else ():
        if not each.is_symlink() and not each.parent.is_symlink() and _paths_of(each):
            yield from jobs_within(each)
    yield path


def bytes_of(path: Path) -> int:
    owned = [job / own for job in jobs_within(path) for own in _paths_of(job)]
    return sum(file.lstat().st_size for own in owned for file in (own, *([] if own.is_symlink() else own.rglob("*"))))


def delete_job(path: Path) -> list[str]:
    """Returns the names of what is left in the folder."""
    for job in list(jobs_within(path)):
        RunFolder(job).remove(_paths_of(job))
        for name in (names.PREVIOUS, names.TRIALS, names.CHECKPOINTS, names.SYNC_WORK, ""):
            with suppress(OSError):  # it holds something else, or is a mount
                (job / name).rmdir()
    return sorted(entry.name for entry in path.iterdir()) if path.exists() else []


def _paths_of(path: Path) -> list[str]:
    """What marks the folder as a job's comes last, so that a deletion that fails can be tried again."""
    own: list[str] = []
    synced = [str(each.relative_to(path)) for name in _IN_SYNC_WORK for each in (path / names.SYNC_WORK).glob(name)]
    report = [names.REPORT] * is_own_report(path / names.REPORT)
    if is_command_run(path):  # what the command has written is the user's
        own = [*synced, *report, *[names.SUMMARY] * has_command_summary(path), names.LOCK, names.FRESH]
        own += [names.MEMORY_SUMMARY, names.REPORTED, names.EVENTS, names.ATTEMPTS, names.COMMAND]
    elif is_study(path):
        own = [*synced, *report]
        own += [names.LOCK, f"{names.STUDY_STORE}-journal", names.STUDY_STORE, names.STUDY]
    elif is_run_folder(path):
        own = [*synced, names.LOCK, names.FRESH, names.COMPILED, ".model.partial", *own_paths(path), names.WRITTEN]
    beside = [*(f".{name}.partial" for name in own), *[STOP] * bool(own), names.JOB, names.LOG]
    return [name for name in (*beside, *own) if os.path.lexists(path / name)]
