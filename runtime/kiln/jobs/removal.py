"""Deletes what torchkiln wrote in a job's folder, and nothing else: `--out` may have been a folder in use."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kiln.jobs.presence import JOB
from kiln.jobs.state import is_job
from kiln.run.folder import (
    COMPILED,
    DRY_RUN,
    FRESH,
    LOCK,
    LOG,
    PREVIOUS,
    REPORT,
    SETTINGS,
    STUDY,
    STUDY_STORE,
    TRIALS,
    WANDB,
    WANDB_RUN,
    RunFolder,
)
from kiln.run.requests import STOP


def files_of(path: Path) -> Iterator[Path]:
    """What marks the folder as a job's comes last, so that a deletion that fails can be tried again."""
    folder = RunFolder(path)
    for inner in _inner_jobs(path):
        yield from files_of(inner)
    names = [LOG, STOP, LOCK, FRESH, *(leftover.name for leftover in path.glob(".*.partial"))]
    if folder.read(STUDY):
        names += [REPORT, f"{STUDY_STORE}-journal", STUDY_STORE, STUDY]
    elif folder.read(SETTINGS):
        names += [COMPILED, *(name for name in folder.own_files() if name != WANDB or folder.read(WANDB_RUN))]
    yield from (path / name for name in [*names, JOB] if os.path.lexists(path / name))


def bytes_of(path: Path) -> int:
    files = [file for own in files_of(path) for file in (own, *([] if own.is_symlink() else own.rglob("*")))]
    return sum(file.lstat().st_size for file in files)


def delete_job(path: Path) -> list[str]:
    """Returns the names of what is left in the folder."""
    folders = list(_folders_of(path))
    for file in list(files_of(path)):
        if file.is_dir() and not file.is_symlink():
            shutil.rmtree(file)
        else:
            file.unlink()
    for folder in folders:
        with suppress(OSError):  # it holds something else, or is a mount
            folder.rmdir()
    return sorted(entry.name for entry in path.iterdir()) if path.exists() else []


def _inner_jobs(path: Path) -> list[Path]:
    inner = [path / DRY_RUN, *(path / PREVIOUS).glob("[0-9]*"), *(path / TRIALS).glob("[0-9]*")]
    return [each for each in inner if not each.is_symlink() and not each.parent.is_symlink() and is_job(each)]


def _folders_of(path: Path) -> Iterator[Path]:
    for inner in _inner_jobs(path):
        yield from _folders_of(inner)
    yield from (path / PREVIOUS, path / TRIALS, path)
