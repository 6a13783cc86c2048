"""Downloads objects in parallel. An interrupted download resumes from its last complete part."""

import hashlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from kiln.errors import InputError
from kiln.storage.bucket import PART_BYTES, Bucket, Listed, ObjectMissingError, Unreachable
from kiln.system.checks.finding import size

_THREADS = 16
_PAUSES = (1, 4, 10)
_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class Wanted:
    name: str
    listed: Listed
    target: Path


def below(folder: Path, name: str) -> Path:
    """The local path of an object. Rejects keys that are not valid paths or would escape `folder`."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or any(len(os.fsencode(part)) > 255 for part in parts):
        raise InputError(f"the object {name!r} does not have a valid file name.", "rename it in the bucket.")
    return folder / PurePosixPath(name)


def is_copied(wanted: Wanted) -> bool:
    """A complete copy has the object's size and modification time."""
    status = wanted.target.stat() if wanted.target.is_file() else None
    return bool(status and (status.st_size, int(status.st_mtime)) == (wanted.listed.bytes, wanted.listed.modified))


def download(bucket: Bucket, files: Sequence[Wanted], partials: Path, *, what: str, fix: str) -> None:
    """`fix` is the advice shown if the disk is too small."""
    if not (missing := [wanted for wanted in files if not is_copied(wanted)]):
        return
    partials.mkdir(parents=True, exist_ok=True)
    total = sum(wanted.listed.bytes for wanted in missing)
    begun = sum(path.stat().st_size for path in partials.iterdir())
    if total - begun > (free := shutil.disk_usage(partials).free):
        cause = f"{what} takes {size(total - begun)}, and the disk of {partials.parent} has {size(free)} free."
        raise InputError(cause, fix)
    queue, over = iter(missing), threading.Event()
    with _progress(f"copying {what}", len(missing), total) as count:

        def work() -> None:
            try:
                while not over.is_set() and (wanted := next(queue, None)):
                    _copy(bucket, wanted, partials, count, over)
            except BaseException:
                over.set()
                raise

        pool = ThreadPoolExecutor(_THREADS)
        try:
            for worker in wait([pool.submit(work) for _ in range(_THREADS)]).done:
                worker.result()
        finally:
            over.set()
            pool.shutdown(wait=False)
    shutil.rmtree(partials)


def _copy(bucket: Bucket, wanted: Wanted, partials: Path, count: Callable[[int], None], over: threading.Event) -> None:
    listed = wanted.listed
    partial = partials / hashlib.sha256(repr((wanted.name, listed)).encode()).hexdigest()
    with partial.open("ab") as file:
        count(file.tell())
        while (start := file.tell()) < listed.bytes:
            if over.is_set():
                return
            part = _read(bucket, wanted.name, start, end := min(start + PART_BYTES, listed.bytes), over)
            if len(part) != end - start:
                raise ObjectMissingError(
                    f"{wanted.name} of {bucket.address} changed while it was copied.", "run it again."
                )
            count(file.write(part))
            file.flush()
    os.utime(partial, (listed.modified, listed.modified))
    wanted.target.parent.mkdir(parents=True, exist_ok=True)
    partial.replace(wanted.target)


def _read(bucket: Bucket, name: str, start: int, end: int, over: threading.Event) -> bytes:
    for pause in _PAUSES:
        try:
            return bucket.read(name, start, end)
        except Unreachable:
            if over.wait(pause):
                raise
    return bucket.read(name, start, end)


@contextmanager
def _progress(title: str, files: int, total: int) -> Iterator[Callable[[int], None]]:
    columns = (
        TextColumn("{task.percentage:.0f}%"),
        BarColumn(),
        DownloadColumn(binary_units=True),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
    )
    is_terminal, told = sys.stderr.isatty(), time.monotonic()
    print(f"{title}: {files:,} file{'s' * (files != 1)}, {size(total)}", file=sys.stderr, flush=True)
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total)

    def count(more: int) -> None:
        nonlocal told
        bar.advance(task, more)
        if not is_terminal and time.monotonic() - told > _SECONDS_BETWEEN_LINES:
            told = time.monotonic()
            print(f"{title}: {bar.tasks[0].percentage:.0f}%", file=sys.stderr, flush=True)

    if is_terminal:
        bar.start()
    try:
        yield count
    finally:
        if is_terminal:
            bar.stop()
