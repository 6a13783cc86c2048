"""On-disk cache of dataset indexes and unpacked files, each valid until its data changes. Imports no torch."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln.errors import InputError
from kiln.run_files import read_json
from kiln.system.environment.platform_disks import find_platform
from kiln.utils.atomic import atomic_write
from kiln.utils.locks import lock_file
from kiln.utils.phases import phase

_UNUSED_SECONDS = 30 * 86400
STAGED = "staged"
_INDEX = re.compile(r"index-[0-9a-f]{32}(\.partial)?")
_STAGED_COPY = re.compile(r"[0-9a-f]{16}")
_SIZES, _IN_USE = "sizes.json", "in-use"


def cache_folder(chosen: Path | None) -> Path:
    if not chosen and not os.environ.get("XDG_CACHE_HOME") and (site := find_platform()) and site.caches:
        return site.caches / ".cache/kiln"
    return chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kiln").expanduser()


def key_of(files: Iterable[str | Path], *params: object) -> str:
    """A cache key from the files' names, sizes and timestamps, and from `params`. Reads no file."""
    digest, here = hashlib.sha256(repr(params).encode(errors="backslashreplace")), os.fsencode(Path.cwd())
    for file in files:
        digest.update((name := os.fsencode(file)) + here * (name[:1] != b"/"))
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
        raise InputError(
            f"cannot write the cache {root}: {error.strerror}.", "set --cache to a writable folder."
        ) from None
    with lock:
        with suppress(OSError):  # some network file systems have no locks
            if not lock_file(lock):
                on_wait()
                with phase("waiting for another process that is preparing the data"):
                    lock_file(lock, wait=True)
        yield


def cached(root: Path, key: str, fill: Callable[[Path], None]) -> Path:
    """The entry's folder, rebuilt if damaged. One process fills it while the others wait."""
    entry = root / f"index-{key}"
    with locked(root, f"index-{key[0]}.lock"):
        if not _is_complete(entry):
            for place in (root, root / STAGED):
                drop_unused(place)
            shutil.rmtree(entry, ignore_errors=True)
            with atomic_write(entry, partial=f"{entry.name}.partial") as partial:
                partial.mkdir()
                fill(partial)
                sizes = {path.name: path.stat().st_size if path.is_file() else None for path in partial.iterdir()}
                (partial / _SIZES).write_text(json.dumps(sizes))
        entry.touch()
    return entry


def is_entry(folder: Path) -> bool:
    """Whether the cache created this folder. `--cache` may point to a folder that holds other files."""
    return bool(_INDEX.fullmatch(folder.name) or (_STAGED_COPY.fullmatch(folder.name) and (folder / "lock").exists()))


def hold(entry: Path) -> None:
    """Protects an entry from eviction while this process runs, and for 30 days from this call."""
    with suppress(OSError):
        entry.touch()
        lock_file(os.open(entry / _IN_USE, os.O_CREAT | os.O_RDWR), shared=True, wait=True)


def drop_unused(root: Path) -> None:
    for entry in filter(is_entry, root.glob("*")):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > _UNUSED_SECONDS:
                with (entry / _IN_USE).open("a") as lock:
                    if lock_file(lock):
                        (entry / "whole").unlink(missing_ok=True)
                        shutil.rmtree(entry)


def _is_complete(entry: Path) -> bool:
    sizes = read_json(entry / _SIZES)
    return bool(sizes) and all(
        (entry / name).exists() and sizes[name] in (None, (entry / name).stat().st_size) for name in sizes
    )
