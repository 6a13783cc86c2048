"""Finds jobs, and stops, repeats and deletes them."""

import difflib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from kiln import run_files as names
from kiln.errors import InputError
from kiln.ownership import has_run_settings, is_own_report, is_study
from kiln.rundir.folder import RunFolder
from kiln.rundir.liveness import is_alive
from kiln.rundir.records import record_of
from kiln.rundir.stop_requests import STOP, ask_to_stop
from kiln.rundir.upload_rate import RATE_FILE
from kiln.system.environment.platform_disks import run_named

RUNS = Path("runs")
_DEEPEST = 4
_POLL_SECONDS = 0.25
_IN_SYNC_WORK = (names.SYNC, RATE_FILE, "sent.json", names.SYNCED_FILES, "partial", "incoming*", "outgoing-*")
# `-m kiln` would import from the working directory, and a script would inherit PYTHONSAFEPATH.
_KILN = [sys.executable, "-c", "import sys; sys.path[:] = filter(None, sys.path); from kiln.cli import main; main()"]


def is_job(path: Path) -> bool:
    """Also true for a run that has not stored its settings yet."""
    marks = (names.LOG, names.JOB, names.COMMAND)
    return has_run_settings(path) or is_study(path) or any(os.path.lexists(path / name) for name in marks)


def all_named(given: list[Path]) -> list[Path]:
    """Each is a folder, or the name of one in runs/."""
    return list({path.resolve(): path for path in map(_named, given)}.values())


def _named(name: Path) -> Path:
    if found := next(filter(is_job, (name, RUNS / name, run_named(name))), None):
        return found
    near = difflib.get_close_matches(str(RUNS / name.name), map(str, find_jobs(RUNS)), n=1, cutoff=0.8)
    fix = f"did you mean {near[0]}?" if near else "`kiln runs list [FOLDER]` lists the runs."
    raise InputError(f"{name} is not a run folder." if os.path.lexists(name) else f"there is no run {name}.", fix)


def find_jobs(root: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    if is_job(root):
        yield root
    may_hold_jobs = not has_run_settings(root) and not is_study(root)
    if depth and may_hold_jobs and root.is_dir() and os.access(root, os.R_OK | os.X_OK):
        for entry in sorted(os.scandir(root), key=lambda entry: entry.name):
            if entry.is_dir() and not entry.name.startswith("."):
                yield from find_jobs(root / entry.name, depth - 1)


def stop_jobs(paths: list[Path], *, seconds: float) -> list[Path]:
    """Returns the jobs that are still running."""
    deadline = time.monotonic() + seconds
    running = list(filter(is_alive, paths))
    while running:
        for path in running:
            try:
                ask_to_stop(path)  # repeatedly, since a job that is still starting ignores the first as stale
            except OSError as error:
                fix = "run this as the user who owns the run."
                raise InputError(f"cannot ask {path} to stop: {error.strerror}.", fix) from None
        time.sleep(_POLL_SECONDS)
        running = list(filter(is_alive, running))
        if time.monotonic() > deadline:
            break
    for path in set(paths) - set(running):
        with suppress(OSError):
            (path / STOP).unlink()
    return running


@dataclass(frozen=True)
class Rerun:
    command: list[str]
    out: Path
    cwd: Path | None


def rerun_of(path: Path, *, fresh: bool, detach: bool) -> Rerun:
    """An unfinished job resumes in its folder. A finished one is left as it is, and starts over in a new folder."""
    if is_alive(path):
        raise InputError(f"{path} is running.", "wait for it, or stop it first.")
    record = record_of(out := path.resolve())
    flags = ["--detach"] if detach else []
    if fresh or record.is_finished():
        out = next(free for number in count(2) if not (free := out.with_name(f"{out.name}-{number}")).exists())
        flags.append("--sync=off")  # or the new run would only download the old one
    arguments, cwd = record.rerun(out, [f"--out={out}", *flags])
    return Rerun([*_KILN, *arguments], out, cwd)


def jobs_within(path: Path) -> Iterator[Path]:
    """Its trials, its earlier runs and its dry run; and last, itself."""
    inner = [path / names.DRY_RUN, *(path / names.PREVIOUS).glob("[0-9]*"), *(path / names.TRIALS).glob("[0-9]*")]
    for each in inner if record_of(path).exists() else ():
        if not each.is_symlink() and not each.parent.is_symlink() and _paths_of(each):
            yield from jobs_within(each)
    yield path


def bytes_of(path: Path) -> int:
    owned = [job / own for job in jobs_within(path) for own in _paths_of(job)]
    return sum(file.lstat().st_size for own in owned for file in (own, *([] if own.is_symlink() else own.rglob("*"))))


def delete_job(path: Path) -> list[str]:
    """Deletes only what torchkiln wrote. Returns the names of what is left in the folder."""
    for job in list(jobs_within(path)):
        RunFolder(job).remove(_paths_of(job))
        for name in (names.PREVIOUS, names.TRIALS, names.CHECKPOINTS, names.SYNC_WORK, ""):
            with suppress(OSError):  # it holds something else, or is a mount
                (job / name).rmdir()
    return sorted(entry.name for entry in path.iterdir()) if path.exists() else []


def _paths_of(path: Path) -> list[str]:
    own: list[str] = []
    if (record := record_of(path)).exists():
        own = [str(each.relative_to(path)) for name in _IN_SYNC_WORK for each in (path / names.SYNC_WORK).glob(name)]
        own += [names.REPORT] if is_own_report(path / names.REPORT) else []
        own += [STOP, names.LOCK, names.FRESH, names.RESERVE, *record.own_paths()]
    beside = [*(f".{name}.partial" for name in own), names.JOB, names.LOG]
    return [name for name in dict.fromkeys([*beside, *own]) if os.path.lexists(path / name)]
