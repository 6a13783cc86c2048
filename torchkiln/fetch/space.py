"""Checking for enough free disk space before work starts."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from torchkiln import progress
from torchkiln.errors import DiskFullError


def require_space(needs: Mapping[Path, int], what: str, fix: str | None = None) -> None:
    """`needs` gives bytes by folder. Folders on one disk count together."""
    for folder in needs:
        needed = sum(count for other, count in needs.items() if other.stat().st_dev == folder.stat().st_dev)
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise DiskFullError(
                f"not enough disk space for {what}: about {progress.size(needed)} is needed, "
                f"and the disk of {folder} has {progress.size(free)} free.",
                fix,
            )
