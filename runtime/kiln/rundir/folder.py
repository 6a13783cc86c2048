"""The run folder: its lock, whether a job is running in it, requests to stop, and its disk. Imports no torch."""

import errno
import os
import re
import secrets
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from kiln.checkpoints import CheckpointDir
from kiln.errors import InputError, size
from kiln.files import atomic_write, lock_file
from kiln.launch.rank import COMMAND_ID, command_id, is_restart
from kiln.observe.events import Event, Warned, to_json_text
from kiln.run_files import (
    ATTEMPTS,
    CHECKPOINTS,
    COMMAND,
    EVENTS,
    FORMAT,
    FRESH,
    JOB,
    LOCK,
    MODEL,
    PREVIOUS,
    RESERVE,
    STUDY,
    SUMMARY,
    SYNC_WORK,
    WRITTEN,
    has_command_summary,
    is_command_run,
    own_paths,
    read_json,
    result_paths,
)
from kiln.settings import Settings
from kiln.settings.declaration import variable_of
from kiln.settings.value_types import Address, seconds_of, sources_in
from kiln.system.environment import Platform, find_platform, is_remote, runs_folder
from kiln.system.machine import boot_id

_SECONDS_TO_DIE, _SECONDS_OF_A_LEASE = 2, 120
_RESERVED_BYTES = 2**18

_SECONDS_OF_SILENCE = 300
_TRIES = 20

STOP = ".stop"
_POLL_SECONDS = 0.5

SECOND = 10**9
LONGEST_SAVE_PAUSE = 60 * SECOND
"""How long a command may write nothing in the middle of saving a checkpoint."""
_BETWEEN_EVENTS = 30 * SECOND
_MOST_CRASHES = 1000

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")

RATE_FILE = "pace.json"
_UPLOADS_AT_A_STOP = 3
"""One that is under way, the newest checkpoint and the best."""
_SECONDS_BETWEEN_READINGS = 1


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
        from kiln.data.sources import ARCHIVE_SUFFIXES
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


@contextmanager
def marked_alive(folder: Path) -> Iterator[None]:
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / JOB).open("a+")
    except OSError as error:
        raise unwritable(error) from None
    with lock:
        os.register_at_fork(after_in_child=lock.close)
        is_mine = _try_lock(lock)
        try:
            yield
        finally:
            with suppress(OSError):
                if is_mine:
                    (folder / JOB).unlink()
                if is_new:
                    folder.rmdir()  # if the command was refused


def _try_lock(lock: TextIO) -> bool:
    for _ in range(_TRIES):  # `is_alive` in another process holds it for an instant
        with suppress(OSError):
            if lock_file(lock):
                return True
        time.sleep(0.01)
    return False


def is_alive(folder: Path) -> bool:
    try:
        return _is_held(folder / LOCK) or _is_held(folder / JOB)
    except OSError:  # this file system has no locks
        written = [path.stat().st_mtime for path in (folder / EVENTS, folder / STUDY) if path.exists()]
        return not (folder / SUMMARY).exists() and time.time() - max(written, default=0) < _SECONDS_OF_SILENCE


def _is_held(path: Path) -> bool:
    try:
        with path.open("rb") as lock:
            return not lock_file(lock, shared=True)
    except FileNotFoundError:
        return False


def ask_to_stop(folder: Path) -> None:
    (folder / STOP).write_text(str(time.time_ns()))


def terminate_self() -> bool:
    """False while nothing would catch the signal."""
    if is_caught := callable(signal.getsignal(signal.SIGTERM)):
        os.kill(os.getpid(), signal.SIGTERM)
    return is_caught


@contextmanager
def watching_stop_requests(folder: Path, stop: Callable[[], bool] = terminate_self) -> Iterator[None]:
    """A request that is already there was meant for an earlier start."""
    stale, over = _request_in(folder), threading.Event()

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            if _request_in(folder) not in (b"", stale) and stop():
                return

    threading.Thread(target=watch, name="kiln-requests", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _request_in(folder: Path) -> bytes:
    with suppress(OSError):
        return (folder / STOP).read_bytes()
    return b""


def write_command(folder: RunFolder, record: dict[str, Any], summary: dict[str, Any] | None = None) -> None:
    """summary.json is only a copy, since the command may write a file of that name."""
    is_ours = has_command_summary(folder.path) or not os.path.lexists(folder.path / SUMMARY)
    folder.write_json(COMMAND, record | {"summary": summary})
    if is_ours and summary:
        folder.write_json(SUMMARY, summary)
    elif is_ours:
        (folder.path / SUMMARY).unlink(missing_ok=True)


def file_system_time(folder: RunFolder) -> int:
    """Now, in nanoseconds. A file server's clock may differ from this machine's."""
    (folder.path / LOCK).touch()
    return (folder.path / LOCK).stat().st_mtime_ns


@dataclass(frozen=True, kw_only=True)
class Attempts:
    """When the command ran in this folder, by the file system's clock."""

    since: int
    """Older files are not the command's."""
    began: int | None = None
    """Of the attempt that has not ended."""
    last_began: int = 0
    """Of the last attempt, ended or not. Older files are an earlier start's."""
    continues: bool = False
    """Whether the last attempt found the same command unfinished."""
    is_resuming: bool = False
    """Whether the last attempt is known to continue from an earlier one."""
    crashes: list[list[int]] = field(default_factory=list)
    """The first and last moment of each period whose files may have been cut off."""

    @classmethod
    def of(cls, folder: RunFolder) -> "Attempts":
        document = folder.read(ATTEMPTS)
        if "since" not in document:
            return cls(since=0 if is_command_run(folder.path) else file_system_time(folder))
        return cls(**{name: document[name] for name in cls.__dataclass_fields__.keys() & document.keys()})

    def write(self, folder: RunFolder) -> "Attempts":
        folder.write_json(ATTEMPTS, asdict(self))
        return self

    def started(self, folder: RunFolder, *, continues: bool = False, is_resuming: bool = False) -> "Attempts":
        now = file_system_time(folder)
        return replace(self, began=now, last_began=now, continues=continues, is_resuming=is_resuming)

    def succeeded(self) -> "Attempts":
        return replace(self, began=None)

    def crashed(self, folder: RunFolder) -> "Attempts":
        """Also for an attempt that was killed long ago, which its last event dates."""
        if self.began is None:
            return self
        last = self.began
        with suppress(OSError):
            last = max(last, (folder.path / EVENTS).stat().st_mtime_ns)
        period = [max(self.began, last - LONGEST_SAVE_PAUSE), min(file_system_time(folder), last + _BETWEEN_EVENTS)]
        return replace(self, began=None, crashes=[*self.crashes, period][-_MOST_CRASHES:])

    def crash_at(self, time: int) -> int | None:
        return next((last for first, last in self.crashes if first <= time <= last), None)


def ephemeral_disk_warning(folder: Path) -> Warned | None:
    if is_remote():  # it goes home, and could not from another disk
        return None
    if site := find_platform():
        is_ephemeral = any(folder.resolve().is_relative_to(disk.resolve()) for disk in site.ephemeral_disks)
        if (
            not site.loses_system_disk
            or site.keeps(folder)
            or (is_on_a_volume(folder.resolve(), _mounts()) and not is_ephemeral)
        ):
            return None
        cause = f"{folder.resolve()} will vanish with this container of {site.name}."
        return Warned(cause=cause, fix=f"point --out at {_persistent_disk(site)}, or add --sync s3://….")
    contained = any(Path(path).exists() for path in _CONTAINER_FILES) or "KUBERNETES_SERVICE_HOST" in os.environ
    if not contained or not (mounts := _mounts()) or is_on_a_volume(folder.resolve(), mounts):
        return None
    return Warned(
        cause=f"{folder.resolve()} is on the container's own file system, and will vanish with the container.",
        fix='mount a folder (docker run -v "$PWD:/workspace" …), or point --out at a volume.',
    )


def disk_space_warning(folder: Path, checkpoint_bytes: int, kept: int) -> Warned | None:
    """At most, the folder holds the recent checkpoints, the best, and one that is being written."""
    there = len(CheckpointDir(folder / CHECKPOINTS).names())
    needed, free = max(1, kept + 2 - there) * checkpoint_bytes, shutil.disk_usage(folder).free
    if needed <= free:
        return None
    site = find_platform()
    is_system = folder.stat().st_dev == Path("/").stat().st_dev
    disk = f"{site.name}'s system disk" if site and is_system else f"the disk of {folder}"
    larger = _persistent_disk(site) if site and is_system else "a larger disk"
    return Warned(
        cause=f"the checkpoints will fill {disk}: they need {size(needed)}, and {size(free)} is free.",
        fix=f"point --out at {larger}, or lower --keep-checkpoints.",
    )


def _persistent_disk(site: Platform) -> str:
    return (
        str(site.persistent_disks[0])
        if site.persistent_disks
        else "AutoDL's file storage, which is mounted once you turn it on"
    )


def is_on_a_volume(folder: Path, mounts: str) -> bool:
    """`mounts` is the text of /proc/self/mounts."""
    holder, kind = _mount_of(folder, mounts)
    # A tmpfs under /dev is the container's. Elsewhere it may well be the host's /tmp, mounted in.
    return holder != Path("/") and not (kind == "tmpfs" and holder.is_relative_to("/dev"))


def is_in_memory(folder: Path) -> bool:
    return _mount_of(folder.resolve(), _mounts())[1] in ("tmpfs", "ramfs")


def _mount_of(folder: Path, mounts: str) -> tuple[Path, str]:
    kinds = {}
    for line in mounts.splitlines():
        _, point, kind, *_ = line.split(" ")
        kinds[Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point))] = kind
    return next(((path, kinds[path]) for path in (folder, *folder.parents) if path in kinds), (Path("/"), ""))


def _mounts() -> str:
    try:
        return os.fsdecode(Path("/proc/self/mounts").read_bytes())
    except OSError:
        return ""


def record_upload_rate(folder: RunFolder, sent_bytes: int, seconds: float) -> None:
    """An upload much smaller than an earlier one was no checkpoint, and is ignored."""
    if 2 * sent_bytes > uploaded_checkpoint_bytes(folder):
        with suppress(OSError):
            rate = {"seconds_a_byte": seconds / sent_bytes, "bytes": sent_bytes}
            RunFolder(folder.path / SYNC_WORK).write_json(RATE_FILE, rate)


def uploaded_checkpoint_bytes(folder: RunFolder) -> int:
    return RunFolder(folder.path / SYNC_WORK).read(RATE_FILE).get("bytes", 0)


class UploadTime:
    """The training process's view of what the uploader has measured."""

    def __init__(self, folder: RunFolder, limit: float, tell: Callable[[Event], None]) -> None:
        self._work, self._limit, self._tell = RunFolder(folder.path / SYNC_WORK), limit, tell
        self._has_warned = False
        self._seconds_a_byte, self._looked = 0.0, -float("inf")

    @classmethod
    def of(cls, folder: RunFolder, settings: Settings, tell: Callable[[Event], None]) -> "UploadTime | None":
        if settings.sync and settings.time_limit and not settings.dry_run:
            return cls(folder, seconds_of(settings.time_limit), tell)
        return None

    def seconds(self, checkpoint_bytes: int) -> float:
        """0 until it is measured. At most half the limit, or on a slow link a run would hardly train."""
        if time.monotonic() - self._looked > _SECONDS_BETWEEN_READINGS:
            self._seconds_a_byte, self._looked = self._work.read(RATE_FILE).get("seconds_a_byte", 0), time.monotonic()
        needed = _UPLOADS_AT_A_STOP * checkpoint_bytes * self._seconds_a_byte
        if needed > self._limit / 2 and not self._has_warned:
            self._has_warned = True
            cause = f"the last uploads may take {needed:,.0f} s on this connection, and finish after --time-limit."
            self._tell(Warned(cause=cause, fix=f"set a limit of {2 * needed:,.0f}s or more, or use a closer bucket."))
        return min(needed, self._limit / 2)
