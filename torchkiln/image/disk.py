"""Estimating the disk space that a build needs on each disk."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.image.runner import WORKERS
from torchkiln.image.step import Step

# Measured on the default cell: a download unpacks to about twice its size, and its layer compresses to about its size.
UNPACKED, COMPRESSED = 2.2, 1.1


def needs(steps: Sequence[Step], to_download: int, store: Store) -> dict[Path, int]:
    sizes = sorted((sum(entry.size for entry in step.downloads) for step in steps), reverse=True)
    # A stage that runs holds its downloads and their files, and its layer waits on the host to be loaded.
    total, in_flight = sum(sizes), sum(sizes[:WORKERS])
    found = Counter({store.folder("."): int(to_download + UNPACKED * in_flight + COMPRESSED * total)})
    info, kind = daemon.connect().info(), daemon.engine().store
    root = Path(info["DockerRootDir"])
    # A daemon on another machine, or in a VM, has a disk that cannot be seen from here.
    if not daemon.address().startswith("unix://") or not root.is_dir():
        return found
    found[root] += int((1 + UNPACKED) * in_flight)
    if kind == "containerd":
        # It keeps each blob beside its files, under Docker's root only if Docker started it.
        is_own = "/docker/" in (info.get("Containerd") or {}).get("Address", "")
        separate = Path("/var/lib/containerd")
        found[root if is_own or not separate.is_dir() else separate] += int((UNPACKED + COMPRESSED) * total)
    else:
        found[root] += int(UNPACKED * total)
    if kind == "podman" and (temporary := Path(os.environ.get("TMPDIR", "/var/tmp"))).is_dir():
        # It copies a layer three times before it unpacks it.
        found[temporary] += int(3 * COMPRESSED * max(sizes, default=0))
    return found
