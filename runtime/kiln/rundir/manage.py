"""Finds jobs, stops, repeats and deletes them, and keeps what a command's earlier start has written."""

import difflib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from kiln import run_files as names
from kiln.console import first_few, phase
from kiln.errors import InputError, size
from kiln.files import atomic_write
from kiln.migrations import OLD_SYNC_FILES
from kiln.run_files import KEPT, has_run_settings, is_own_report, is_study
from kiln.rundir.completeness import (
    File,
    Files,
    files_among,
    is_aside,
    is_numbered,
    is_output,
    is_temporary,
    may_hold_state,
    series_of,
    superseded,
)
from kiln.rundir.folder import LONGEST_SAVE_PAUSE, RATE_FILE, STOP, Attempts, RunFolder, ask_to_stop, is_alive
from kiln.rundir.records import CommandRecord, record_of
from kiln.system.environment import run_named

RUNS = Path("runs")
_DEEPEST = 4
_POLL_SECONDS = 0.25
_IN_SYNC_WORK = (RATE_FILE, names.SYNCED_FILES, "partial", "incoming*", "outgoing-*", *OLD_SYNC_FILES)
# `-m kiln` would import from the working directory, and a script would inherit PYTHONSAFEPATH.
_KILN = [sys.executable, "-c", "import sys; sys.path[:] = filter(None, sys.path); from kiln.cli import main; main()"]

_ROOM = 2
"""For the copy, and for the command's next checkpoint."""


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
    return Rerun([*_KILN, *record.rerun(out, [f"--out={out}", *flags])], out, record.cwd())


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


def keep_earlier_files(record: CommandRecord, synced: Files, *, continues: bool, is_resuming: bool) -> None:
    """`continues` says that the same command is unfinished. The bucket keeps the `synced` checkpoints itself."""
    files = {
        path: file
        for path, file in record.files(synced).items()
        if not (
            file.link or is_output(path) or is_temporary(path) or (synced.get(path) == file and may_hold_state(path))
        )
    }
    newest = {series_of(path): file.mtime_ns for path, file in sorted(files.items(), key=lambda each: each[1].mtime_ns)}
    disk = record.path.stat().st_dev

    def needs_copy(path: str) -> bool:
        """A hard link costs nothing, and survives a deletion. Only a copy survives being overwritten."""
        if is_aside(path) or not is_numbered(path):
            return not is_aside(path)
        # The same command overwrites checkpoint-500 only once it has come as far again.
        is_newest = newest[series_of(path)] - files[path].mtime_ns < LONGEST_SAVE_PAUSE
        return is_newest and not (continues and (record.path / path).stat().st_dev == disk)

    copied = set(filter(needs_copy, files))
    needed, free = _ROOM * sum(files[path].size for path in copied), shutil.disk_usage(record.path).free
    if needed > free:
        if not is_resuming:
            cause = f"the command may overwrite its files in {record.path}, and there is no room for a copy of them."
            fix = f"free {size(needed - free)}; or if the command resumes by itself, say so with --resume-args ''."
            raise InputError(cause, fix)
        copied = set()
    if not files:
        return
    with phase("copying the earlier start's files"), atomic_write(_places(record.path)[0]) as kept:
        kept.mkdir()
        for path in files:
            (kept / path).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError, PermissionError):
                if path in copied:
                    shutil.copy2(record.path / path, kept / path)
                    continue
            with suppress(OSError):  # it lies on another disk
                os.link((record.path / path).resolve(), kept / path)


def settle_earlier_files(record: CommandRecord) -> str | None:
    """Once an attempt has ended, moves those that it has destroyed to previous/N, and says so."""
    if not (place := next(filter(Path.is_dir, _places(record.path)), None)):
        return None
    kept, now = files_among(place, os.listdir(place)), record.files()  # noqa: PTH208
    gone = {path for path, file in kept.items() if now.get(path) != file}
    if gone and (attempts := Attempts.of(record.folder)).continues:
        changed = {path for path, file in now.items() if kept.get(path) != file}
        complete = record.complete_files(changed, now, kept, is_over=True)
        gone -= superseded(gone - now.keys(), complete) | (complete if attempts.is_resuming else set())
    lost = sorted(path for path in gone if not is_aside(path) and not _starts_with(record.path / path, place / path))
    _move(place, record.path, [path for path in gone if is_aside(path) and path not in now])  # it has cleared them
    _move(place, aside := record.folder.move_aside([]) if lost else record.path, lost)
    shutil.rmtree(place)
    return (
        f"the command has replaced or deleted {first_few(lost)}; the earlier start's are in {aside}" if lost else None
    )


def _move(source: Path, target: Path, paths: list[str]) -> None:
    for path in paths:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).replace(target / path)


def _places(folder: Path) -> list[Path]:
    """The better first: beside the folder, they survive a command that begins by clearing it."""
    folder = folder.resolve()
    is_usable = os.access(folder.parent, os.W_OK) and folder.parent.stat().st_dev == folder.stat().st_dev
    beside = [folder.with_name(f".{folder.name[:100]}{KEPT}")] if is_usable and not os.path.ismount(folder) else []
    return [*beside, folder / KEPT]


def _starts_with(path: Path, earlier: Path) -> bool:
    """True of a file that was only appended to, or written again as it was."""
    if not path.is_file() or File.at(path).size < File.at(earlier).size:
        return False
    with path.open("rb") as new, earlier.open("rb") as old:
        return all(new.read(len(block)) == block for block in iter(lambda: old.read(2**20), b""))
