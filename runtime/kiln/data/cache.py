"""Work on data that is done once a machine, and kept until the data changes. Imports no torch."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln.environment.site import find_site
from kiln.errors import InputError

_UNUSED_SECONDS = 30 * 86400


def cache_folder(chosen: Path | None) -> Path:
    if not chosen and not os.environ.get("XDG_CACHE_HOME") and (site := find_site()) and site.caches:
        return site.caches / ".cache/kiln"
    return chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kiln").expanduser()


def key_of(files: Iterable[str | Path], *recipe: object) -> str:
    """Changes with a file's name, size or times, and with the recipe. Reads no file."""
    digest = hashlib.sha256(repr((Path.cwd(), recipe)).encode(errors="backslashreplace"))
    for file in files:
        digest.update(os.fsencode(file))
        with suppress(OSError):
            status = os.stat(file)  # noqa: PTH116  (there may be millions)
            digest.update(f"\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\0".encode())
    return digest.hexdigest()[:32]


@contextmanager
def locked(root: Path, name: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`name` is the lock's path in the cache."""
    try:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        lock = (root / name).open("a")
    except OSError as error:
        raise InputError(f"cannot write the cache {root}: {error.strerror}.", "give --cache another folder.") from None
    with lock:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(root: Path, key: str, fill: Callable[[Path], None]) -> Path:
    """The entry's folder. Of processes that ask at once, one fills it and the others wait."""
    entry, partial = root / f"index-{key}", root / f"index-{key}.partial"
    with locked(root, f"index-{key[0]}.lock"):
        if not entry.exists():
            _drop_unused(root)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                _flush(partial)
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        entry.touch()
    return entry


def _flush(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _drop_unused(root: Path) -> None:
    for entry in root.glob("index-*"):
        with suppress(OSError):
            if entry.is_dir() and time.time() - entry.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(entry)
