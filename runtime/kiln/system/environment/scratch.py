"""Finds a writable folder when the usual one is not."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

TEMPORARY = (Path("/tmp"), Path("/var/tmp"))
SHARED_MEMORY = Path("/dev/shm")


def nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(level for level in (path, *path.parents) if os.path.lexists(level))


def can_write(folder: Path) -> bool:
    """Whether the folder can be written to, or could be made."""
    existing = nearest_existing(folder)
    return os.access(existing, os.W_OK | os.X_OK) and existing.is_dir()


def can_run_code(folder: Path) -> bool:
    """Compiled kernels cannot be loaded from a noexec mount, which /dev/shm and Docker's --tmpfs are."""
    return can_write(folder) and not os.statvfs(nearest_existing(folder)).f_flag & os.ST_NOEXEC


def for_temporary_files() -> Path | None:
    # Unix sockets are created here, and a mounted folder may not support them.
    return _private_folder([*TEMPORARY, SHARED_MEMORY, *_working_folder()])


def for_caches() -> Path | None:
    # Shared memory comes last: Docker's 64 MB would not hold a model.
    return _private_folder([*TEMPORARY, *_working_folder(), SHARED_MEMORY])


def for_code() -> Path | None:
    parents = [*TEMPORARY, *_working_folder(), SHARED_MEMORY]
    return _private_folder([parent for parent in parents if can_run_code(parent)])


def _working_folder() -> list[Path]:
    try:
        return [Path.cwd()]
    except OSError:
        return []


def _private_folder(parents: Sequence[Path]) -> Path | None:
    for parent in parents:
        folder = parent / f".kiln-{os.getuid()}"
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
        except OSError:
            continue
        # On a shared machine someone else may have taken the name, and code is loaded from here.
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and can_write(folder):
            return folder
    return None
