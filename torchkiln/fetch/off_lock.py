"""Off-lock builds: falling back to the current system packages when the archives have dropped a locked one."""

from dataclasses import replace
from pathlib import Path

from torchkiln import progress
from torchkiln.clients.store import Store
from torchkiln.fetch.transfer import DownloadError, Fault
from torchkiln.lock import requests
from torchkiln.lock.debs import resolve_debs
from torchkiln.lock.entries import Deb
from torchkiln.lock.file import Lock, read_lock, write_lock
from torchkiln.lock.image_locks import ImageLocks
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.matrix.project import Project


def remembered(lock: Lock[Deb], store: Store) -> Path:
    """Where the substitute for `lock` is kept, so that a build after an off-lock `fetch` needs no network."""
    return store.root / "off-lock" / f"{lock.digest}.txt"


def substitute(project: Project, locks: ImageLocks, error: DownloadError, mirrors: Mirrors, store: Store) -> ImageLocks:
    """The locks with current system packages. Re-raises `error` unless it is about a dropped system package."""
    known_gone = error.fault is Fault.UNREACHABLE and remembered(locks.flavor_system, store).exists()
    if not isinstance(error.entry, Deb) or not (error.fault is Fault.NOT_FOUND or known_gone):
        raise error
    progress.warn(
        f"{error.cause}\nUsing newer system packages instead, and labeling the image as off-lock.\n"
        f"To make it reproducible again, run `torchkiln lock --upgrade-package {error.entry.name}`."
    )

    def current(lock: Lock[Deb], flavor: str, below: Lock[Deb] | None = None) -> Lock[Deb]:
        if not known_gone:
            request = requests.system(project, flavor, locks.platform, below)
            write_lock(remembered(lock, store), resolve_debs(request, mirrors, store))
        return read_lock(remembered(lock, store), Deb)

    system = current(locks.system, BASE_FLAVOR)
    whole = system if locks.flavor == BASE_FLAVOR else current(locks.flavor_system, locks.flavor, system)
    return replace(locks, system=system, flavor_system=whole)
