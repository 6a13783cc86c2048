"""All the locks that one image is built from."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, Protocol, cast

from torchkiln import digests
from torchkiln.clients.uv import Target
from torchkiln.errors import InputError
from torchkiln.lock import requests
from torchkiln.lock.entries import CondaPackage, Deb, Wheel
from torchkiln.lock.file import E, Lock, read_lock
from torchkiln.matrix.model import BASE_FLAVOR, Cell, Platform
from torchkiln.matrix.project import Project


class MissingLockError(InputError):
    pass


class StaleLockError(InputError):
    pass


class Obtain(Protocol):
    """Returns a request's lock, by reading its file or by resolving it."""

    def __call__(self, request: requests.Request[E]) -> Lock[E]: ...


@dataclass(frozen=True)
class ImageLocks:
    cell: Cell
    flavor: str
    platform: Platform
    system: Lock[Deb]
    python: Lock[CondaPackage]
    micromamba: Lock[CondaPackage]
    uv: Lock[Wheel]
    wheels: Lock[Wheel]
    flavor_system: Lock[Deb]
    """All of the flavor's system packages, including those of `system`."""
    flavor_wheels: Lock[Wheel]
    nvcc: Lock[CondaPackage] | None = None

    @property
    def target(self) -> Target:
        return Target(self.cell.python, self.platform, self.system.facts["glibc"])

    @property
    def digest(self) -> str:
        parts = (self.flavor_system, self.python, self.flavor_wheels, self.nvcc)
        return digests.of_value([lock.digest for lock in parts if lock])

    def without(self, names: Collection[str]) -> "ImageLocks":
        """These locks without the wheels that a user's requirements replace."""

        def less(lock: Lock[Wheel]) -> Lock[Wheel]:
            return replace(lock, entries=tuple(wheel for wheel in lock.entries if wheel.name not in names))

        return replace(self, wheels=less(self.wheels), flavor_wheels=less(self.flavor_wheels))


def existing(request: requests.Request[E]) -> Lock[E] | None:
    return read_lock(request.path, cast(type[E], request.kind)) if request.path.exists() else None


def read_current(request: requests.Request[E]) -> Lock[E]:
    lock = existing(request)
    if lock is None:
        raise MissingLockError(f"there is no lock {request.path} yet.", "run `torchkiln lock` for this cell.")
    if not request.is_met_by(lock):
        raise StaleLockError(
            f"the lock {request.path} is stale: what it was resolved from has changed.",
            "run `torchkiln lock`, and commit the result.",
        )
    return lock


def collect(project: Project, cell: Cell, flavor: str, platform: Platform, obtain: Obtain = read_current) -> ImageLocks:
    project.matrix.flavor(flavor)
    if platform not in cell.platforms:
        others = [other.name for other in project.matrix.cells if platform in other.platforms]
        raise InputError(f"{cell.name} has no CUDA wheels for {platform}.", f"use one of: {', '.join(others)}.")
    system = flavor_system = obtain(requests.system(project, BASE_FLAVOR, platform))
    target = Target(cell.python, platform, system.facts["glibc"])
    python = obtain(requests.python(project, cell.python, platform))
    micromamba, uv = obtain(requests.tool(project, "micromamba", platform)), obtain(requests.uv(project, platform))
    wheels = flavor_wheels = obtain(requests.wheels(project, cell, BASE_FLAVOR, target))
    if flavor != BASE_FLAVOR:
        flavor_system = obtain(requests.system(project, flavor, platform, system))
        flavor_wheels = obtain(requests.wheels(project, cell, flavor, target, wheels))
    return ImageLocks(cell, flavor, platform, system, python, micromamba, uv, wheels, flavor_system, flavor_wheels)


def with_nvcc(project: Project, locks: ImageLocks, obtain: Obtain = read_current) -> ImageLocks:
    return replace(locks, nvcc=obtain(requests.nvcc(project, locks.cell, locks.platform)))


def state(project: Project, cell: Cell) -> Literal["locked", "unlocked", "stale"]:
    try:
        collect(project, cell, BASE_FLAVOR, cell.platforms[0])
    except MissingLockError:
        return "unlocked"
    except StaleLockError:
        return "stale"
    return "locked"
