"""Keeps what a command's earlier start has written, since a later one may start from scratch and overwrite it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from kiln.errors import InputError
from kiln.run_files import KEPT
from kiln.rundir.command_folder import LONGEST_SAVE_PAUSE, Attempts
from kiln.rundir.records import CommandRecord
from kiln.rundir.written_files import (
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
from kiln.system.checks.finding import size
from kiln.utils.atomic import atomic_write
from kiln.utils.phases import phase

_ROOM = 2
"""For the copy, and for the command's next checkpoint."""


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
    examples = ", ".join(lost[:3]) + (", …" if lost[3:] else "")
    return f"the command has replaced or deleted {examples}; the earlier start's are in {aside}" if lost else None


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
