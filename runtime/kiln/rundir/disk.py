"""Whether a run's disk lasts and has room, and how quickly its checkpoints reach the bucket."""

import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kiln.checkpoints.directory import CheckpointDir
from kiln.errors import size
from kiln.observe.events import Event, Warned
from kiln.run_files import CHECKPOINTS, SYNC_WORK
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings
from kiln.settings.value_types import seconds_of
from kiln.system.environment import Platform, find_platform

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")

RATE_FILE = "pace.json"
_UPLOADS_AT_A_STOP = 3
"""One that is under way, the newest checkpoint and the best."""
_POLL_SECONDS = 1


def ephemeral_disk_warning(folder: Path) -> Warned | None:
    if site := find_platform():
        is_ephemeral = any(folder.resolve().is_relative_to(disk.resolve()) for disk in site.passing)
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
    return str(site.lasting[0]) if site.lasting else "AutoDL's file storage, which is mounted once you turn it on"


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
        if time.monotonic() - self._looked > _POLL_SECONDS:
            self._seconds_a_byte, self._looked = self._work.read(RATE_FILE).get("seconds_a_byte", 0), time.monotonic()
        needed = _UPLOADS_AT_A_STOP * checkpoint_bytes * self._seconds_a_byte
        if needed > self._limit / 2 and not self._has_warned:
            self._has_warned = True
            cause = f"the last uploads may take {needed:,.0f} s on this connection, and finish after --time-limit."
            self._tell(Warned(cause=cause, fix=f"set a limit of {2 * needed:,.0f}s or more, or use a closer bucket."))
        return min(needed, self._limit / 2)
