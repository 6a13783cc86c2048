"""Tells whether a folder will vanish with the container."""

import os
import re
from pathlib import Path

from kiln.observe.events import Warned

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")


def vanishing_warning(folder: Path) -> Warned | None:
    contained = any(Path(path).exists() for path in _CONTAINER_FILES) or "KUBERNETES_SERVICE_HOST" in os.environ
    try:
        mounts = os.fsdecode(Path("/proc/self/mounts").read_bytes())
    except OSError:
        return None
    if not contained or is_on_a_volume(folder.resolve(), mounts):
        return None
    return Warned(
        cause=f"{folder.resolve()} is on the container's own file system, and will vanish with the container.",
        fix='mount a folder (docker run -v "$PWD:/workspace" …), or point --out at a volume.',
    )


def is_on_a_volume(folder: Path, mounts: str) -> bool:
    """`mounts` is the text of /proc/self/mounts."""
    kinds = {}
    for line in mounts.splitlines():
        _, point, kind, *_ = line.split(" ")
        kinds[Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point))] = kind
    holder = next((path for path in (folder, *folder.parents) if path in kinds), Path("/"))
    # A tmpfs under /dev is the container's. Elsewhere it may well be the host's /tmp, mounted in.
    return holder != Path("/") and not (kinds[holder] == "tmpfs" and holder.is_relative_to("/dev"))
