"""Deletes what torchkiln wrote in a job's folder, and nothing else: `--out` may have been a folder in use."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kiln.jobs.presence import JOB
from kiln.jobs.state import is_job, is_run, is_study
from kiln.observe.forwarding.follow import SENT
from kiln.observe.forwarding.to_tensorboard import SUFFIX
from kiln.run import folder as names
from kiln.run.folder import RunFolder
from kiln.run.requests import STOP

_SHARED = (names.TENSORBOARD, names.WANDB, names.REPORT, names.MISTAKES)
"""Other programs write these too."""
_END_OF_A_REPORT = b"Written by torchkiln"


def jobs_within(path: Path) -> Iterator[Path]:
    """Its trials, its earlier runs and its dry run; and last, itself."""
    inner = [path / names.DRY_RUN, *(path / names.PREVIOUS).glob("[0-9]*"), *(path / names.TRIALS).glob("[0-9]*")]
    for each in inner if is_run(path) or is_study(path) else ():
        if not each.is_symlink() and not each.parent.is_symlink() and is_job(each):
            yield from jobs_within(each)
    yield path


def bytes_of(path: Path) -> int:
    owned = [file for job in jobs_within(path) for file in _files_of(job)]
    return sum(file.lstat().st_size for own in owned for file in (own, *([] if own.is_symlink() else own.rglob("*"))))


def delete_job(path: Path) -> list[str]:
    """Returns the names of what is left in the folder."""
    for job in list(jobs_within(path)):
        for file in _files_of(job):
            if file.is_dir() and not file.is_symlink():
                shutil.rmtree(file)
            else:
                file.unlink()
        for name in (names.PREVIOUS, names.TRIALS, names.TENSORBOARD, names.WANDB, ""):
            with suppress(OSError):  # it holds something else, or is a mount
                (job / name).rmdir()
    return sorted(entry.name for entry in path.iterdir()) if path.exists() else []


def _files_of(path: Path) -> list[Path]:
    """What marks the folder as a job's comes last, so that a deletion that fails can be tried again."""
    own: list[str] = []
    if is_study(path):
        own = [names.LOCK, f"{names.STUDY_STORE}-journal", names.STUDY_STORE, names.STUDY]
    elif is_run(path):
        own = [name for name in RunFolder(path).own_files() if name not in _SHARED]
        own = [names.LOCK, names.FRESH, names.COMPILED, names.SYNC_WORK, ".model.partial", *own]
    files = [path / name for name in (*(f".{name}.partial" for name in own), STOP, JOB, names.LOG, *own)]
    return [file for file in (*(_own_among_shared(path) if own else ()), *files) if os.path.lexists(file)]


def _own_among_shared(path: Path) -> Iterator[Path]:
    folder, report = RunFolder(path), path / names.REPORT
    if report.is_file() and _END_OF_A_REPORT in report.read_bytes()[-200:]:
        yield report
    if "confusion" in folder.read(names.MISTAKES):
        yield path / names.MISTAKES
    yield from (*(path / names.TENSORBOARD).glob(f"events.out.tfevents.*{SUFFIX}"), path / names.TENSORBOARD / SENT)
    if run_id := folder.read(names.WANDB_RUN).get("id"):
        yield from (each for each in (path / names.WANDB).glob("*run-*") if each.name.endswith(f"-{run_id}"))
        yield path / names.WANDB / SENT
