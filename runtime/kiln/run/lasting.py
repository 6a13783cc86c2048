"""Tells what a folder is on: whether it will vanish with the container, or is held in memory."""

import os
import re
from pathlib import Path

from kiln.observe.events import Warned

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")


def vanishing_warning(folder: Path) -> Warned | None:
    contained = any(Path(path).exists() for path in _CONTAINER_FILES) or "KUBERNETES_SERVICE_HOST" in os.environ
    if not contained or not (mounts := _mounts()) or is_on_a_volume(folder.resolve(), mounts):
        return None
    return Warned(
        cause=f"{folder.resolve()} is on the container's own file system, and will vanish with the container.",
        fix='mount a folder (docker run -v "$PWD:/workspace" …), or point --out at a volume.',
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
