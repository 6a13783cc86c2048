"""The run folder. Imports no torch."""

import errno
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from kiln.errors import InputError
from kiln.launch.rank import COMMAND_ID, command_id, is_restart
from kiln.observe.json_text import to_json_text
from kiln.ownership import is_command_run, own_paths, result_paths
from kiln.run_files import FORMAT, FRESH, LOCK, MODEL, PREVIOUS, RESERVE, WRITTEN, read_json
from kiln.settings import Settings
from kiln.settings.address import Address, sources_in
from kiln.settings.declaration import variable_of
from kiln.system.environment.platform_disks import runs_folder
from kiln.system.machine.host import boot_id
from kiln.utils.atomic import atomic_write
from kiln.utils.locks import lock_file

_SECONDS_TO_DIE, _SECONDS_OF_A_LEASE = 2, 120
_RESERVED_BYTES = 2**18


def output_dir_of(settings: Settings) -> Path:
    if settings.out:
        # A `train` within a command's run has inherited that run's folder.
        is_inherited = COMMAND_ID in os.environ and str(settings.out) == os.environ.get(variable_of("out"))
        if is_inherited and is_command_run(settings.out):
            return settings.out / output_dir_of(replace(settings, out=None)).name
        return settings.out
    if settings.task:
        return runs_folder(settings.task.stem)
    name = "-".join([_name_of(source.place) for source in sources_in(settings.data)[:3]] or ["digits"])
    model = settings.model_name.rstrip("/")
    model = model if model.startswith("torchvision/") else model.rpartition("/")[2]
    return runs_folder(re.sub(r"[^\w.-]+", "-", f"{name}-{model}"))


def _name_of(place: Path | Address) -> str:
    if isinstance(place, Address):
        from kiln.data.archives import ARCHIVE_SUFFIXES
        from kiln.data.tables import SUFFIXES  # it imports NumPy, which `kiln runs` does without

        name, is_file = place.name, place.lower().endswith(SUFFIXES + ARCHIVE_SUFFIXES)
    else:
        path = Path(os.path.normpath(place.absolute()))
        name, is_file = path.name, path.is_file()
    return Path(name).stem.removesuffix(".tar") if is_file else name


def unwritable(error: OSError) -> InputError:
    cause = f"cannot write {error.filename}: {error.strerror}."
    return InputError(cause, f"give --out a folder that user {os.getuid()} may write.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claimed(self) -> Iterator["RunFolder"]:
        """Locks the folder. The kernel releases the lock when the process exits, so a dead run blocks nobody."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / LOCK).open("a+", errors="replace")
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise unwritable(error) from None
        with lock:
            # Data loader workers may outlive a killed run by seconds, and must not hold its lock.
            os.register_at_fork(after_in_child=lock.close)
            if not _acquire(lock):
                raise InputError(f"another run is writing {self.path}.", "wait for it, or use another --out.")
            with suppress(OSError):
                (self.path / RESERVE).write_bytes(os.urandom(_RESERVED_BYTES))  # zeros would be compressed away
            try:
                yield self
            finally:
                with suppress(OSError):
                    (self.path / RESERVE).unlink()

    def is_fresh(self, settings: Settings) -> bool:
        """A restart, or a job that the scheduler has requeued, must not start over again."""
        return settings.fresh and not (is_restart() and self.read(FRESH).get("by") == command_id())

    def mark_fresh(self) -> None:
        self.write_json(FRESH, {"by": command_id(), "id": secrets.token_hex(4)})

    def has_result(self) -> bool:
        description = self.read(MODEL)
        return bool(description) and all((self.path / name).exists() for name in description.get("files", []))

    def record(self, result: Iterable[str] = ()) -> None:
        """Marks the folder as a run folder. Call it with the result's files before they are put there."""
        self.write_json(WRITTEN, {"result": sorted({*result_paths(self.path), *result})})

    def set_aside(self) -> Path | None:
        """Moves an earlier run to `previous/N`: within the folder, since the folder may be a mount."""
        if not (paths := own_paths(self.path)):
            return None
        self.record()
        result = result_paths(self.path)
        RunFolder(aside := self.move_aside(paths)).record(result)
        self.write_json(WRITTEN, {"result": []})
        return aside

    def move_aside(self, paths: list[str]) -> Path:
        aside = next(path for number in count(1) if not os.path.lexists(path := self.path / PREVIOUS / str(number)))
        aside.mkdir(parents=True)
        for each in paths:
            (aside / each).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path / each, aside / each)  # checkpoints/ may be a link to another disk
        self._drop_empty_parents(paths)
        return aside

    def remove(self, paths: list[str]) -> None:
        for path in (self.path / each for each in paths):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self._drop_empty_parents(paths)

    def _drop_empty_parents(self, paths: list[str]) -> None:
        for parent in sorted({parent for path in paths for parent in Path(path).parents[:-1]}, reverse=True):
            with suppress(OSError):  # it holds something else, or is a mount or a link
                (self.path / parent).rmdir()

    def read(self, name: str) -> dict[str, Any]:
        """Empty if the file is missing or damaged."""
        return read_json(self.path / name)

    def write_json(self, name: str, document: dict[str, Any]) -> None:
        self.write(name, (to_json_text({"format": FORMAT} | document, indent=2) + "\n").encode())

    def write(self, name: str, content: bytes) -> None:
        """Writes atomically."""
        try:
            with atomic_write(self.path / name) as partial:
                partial.write_bytes(content)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and (self.path / RESERVE).exists():
                (self.path / RESERVE).unlink(missing_ok=True)
                return self.write(name, content)
            raise OSError(error.errno, error.strerror, str(self.path / name)) from None


def _acquire(lock: TextIO) -> bool:
    """The file names the holder's machine, since a lost machine's lock lasts until its lease on the server ends."""
    lock.seek(0)
    deadline = time.monotonic() + (_SECONDS_TO_DIE if lock.read() in ("", boot_id()) else _SECONDS_OF_A_LEASE)
    try:
        while not lock_file(lock):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        lock.truncate(0)
        os.write(lock.fileno(), boot_id().encode())
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            print(f"warning: {lock.name} cannot be locked, so a second run there would go unnoticed.", file=sys.stderr)
    return True
