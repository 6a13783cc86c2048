"""Checks a folder's disk: whether it is deleted with the container, has enough space, or is in memory."""

import os
import re
import shutil
from pathlib import Path

from kiln.checkpoints.directory import CheckpointDir
from kiln.observe.events import Warned
from kiln.run_files import CHECKPOINTS
from kiln.system.checks.finding import size
from kiln.system.environment.platform_disks import Platform, find_platform

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")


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
