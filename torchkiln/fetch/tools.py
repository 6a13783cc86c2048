"""Programs that the builder runs on the host, locked like the images' packages."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from torchkiln.clients import conda
from torchkiln.clients.store import Store
from torchkiln.errors import MachineError
from torchkiln.fetch.fetcher import Fetcher
from torchkiln.lock import requests
from torchkiln.lock.entries import CondaPackage
from torchkiln.lock.locker import Locker
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.project import SHIPPED, Project, host_platform

FOLDER = "tools"


def package(name: str, project: Project, mirrors: Mirrors, store: Store) -> CondaPackage:
    """Download the tool's package, as pinned by the project's lock or else by the built-in one."""
    own, shipped = (requests.tool(each, name, host_platform()) for each in (project, replace(project, root=SHIPPED)))
    lock = Locker(mirrors, store).fill_in(shipped if shipped.path.exists() and not own.path.exists() else own)
    found = next(entry for entry in lock.entries if entry.name == name)
    Fetcher(store, mirrors, project.matrix.cell()).fetch([found])
    return found


def program(name: str, project: Project, mirrors: Mirrors, store: Store) -> Path:
    if sys.platform != "linux":
        if found := shutil.which(name):
            return Path(found)
        raise MachineError(f"`{name}` is not on PATH, and the locked one is for Linux.", f"install {name}.")
    locked = package(name, project, mirrors, store)
    path = store.folder(FOLDER) / f"{name}-{locked.sha256}"
    if not path.exists():
        with store.scratch() as folder:
            conda.copy_program(store.verified(locked.sha256, locked.filename), locked.filename, name, folder / name)
            (folder / name).replace(path)
    return path
