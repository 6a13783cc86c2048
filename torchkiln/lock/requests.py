"""The locks of one image, and the request that each is resolved from. A lock is stale when its request changes."""

import tomllib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Generic, Literal, Protocol, cast

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.clients.pypi import ExtraSources, Target
from torchkiln.errors import InputError
from torchkiln.files import sha256_json
from torchkiln.lockfile import CondaPackage, Deb, E, Entry, Lock, Wheel, read_lock
from torchkiln.matrix.model import BASE_FLAVOR, Cell, Platform
from torchkiln.matrix.project import Project

_ADDED_TO_THE_RUNTIME = {"psutil"}


@dataclass(frozen=True)
class Request(Generic[E]):
    """The fields' names are hashed into each lock's inputs, so renaming one makes every stored lock stale."""

    path: Path

    kind: ClassVar[type[Entry]]
    # Where files come from never makes a lock stale.
    _NOT_INPUTS: ClassVar[set[str]] = {"path", "sources", "cell"}

    @property
    def inputs(self) -> str:
        return sha256_json({key: value for key, value in asdict(self).items() if key not in self._NOT_INPUTS})

    def matches(self, lock: Lock[E]) -> bool:
        return lock.inputs == self.inputs


@dataclass(frozen=True)
class DebRequest(Request[Deb]):
    platform: Platform
    suite: str
    base: str | None
    packages: tuple[str, ...]
    below: tuple[str, ...] = ()
    """Pins of the layer underneath."""

    kind = Deb


@dataclass(frozen=True)
class CondaRequest(Request[CondaPackage]):
    platform: Platform
    specs: tuple[str, ...]

    kind = CondaPackage


@dataclass(frozen=True)
class WheelRequest(Request[Wheel]):
    target: Target
    requirements: tuple[str, ...]
    constraints: tuple[str, ...] = ()
    cell: Cell | None = None
    sources: ExtraSources = field(default_factory=ExtraSources)

    kind = Wheel

    def matches(self, lock: Lock[Wheel]) -> bool:
        """A lock from before the runtime needed a package is still current, if it has that package anyway."""
        locked = _ADDED_TO_THE_RUNTIME.intersection(wheel.name for wheel in lock.entries)
        earlier = replace(self, requirements=tuple(text for text in self.requirements if text not in locked))
        return lock.inputs in (self.inputs, earlier.inputs)


def system_request(project: Project, flavor: str, platform: Platform, below: Lock[Deb] | None = None) -> DebRequest:
    matrix = project.matrix
    return DebRequest(
        project.lockfiles / "system" / f"{flavor}-{platform}.txt",
        platform,
        matrix.image.suite,
        matrix.image.base,
        # The image's entry point is tini, whatever a matrix says.
        tuple(sorted({"tini", *matrix.flavor(BASE_FLAVOR).apt, *matrix.flavor(flavor).apt})),
        tuple(sorted(below.pins)) if below else (),
    )


def tool_request(project: Project, name: str, platform: Platform) -> CondaRequest:
    return CondaRequest(project.lockfiles / "tools" / f"{name}-{platform}.txt", platform, (name,))


def nvcc_request(project: Project, cell: Cell, platform: Platform) -> CondaRequest:
    """Without the `cuda-nvcc` package's own gcc, and without the libraries that torch's wheels bring."""
    specs = ("cuda-nvcc-impl", "cuda-driver-dev", "cuda-profiler-api", "ninja", "make", f"cuda-version={cell.cuda}")
    return CondaRequest(project.lockfiles / "nvcc" / f"{cell.cuda}-{platform}.txt", platform, specs)


def wheels_request(
    project: Project, cell: Cell, flavor: str, target: Target, below: Lock[Wheel] | None = None
) -> WheelRequest:
    matrix = project.matrix
    wanted = [*matrix.flavor(BASE_FLAVOR).requirements, *matrix.flavor(flavor).requirements]
    if cell.has_runtime:
        wanted += tomllib.loads((project.runtime / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [text for text in wanted if canonicalize_name(Requirement(text).name) not in cell.without]
    wanted += [f"{name}=={version}" for name, version in cell.torch_pins.items()]
    return WheelRequest(
        project.lockfiles / cell.name / f"{flavor}-{target.platform}.txt",
        target,
        tuple(sorted(set(wanted))),
        tuple(sorted({*cell.constraints, *(below.pins if below else ())})),
        cell,
        ExtraSources(matrix.image.indexes),
    )


class MissingLockError(InputError):
    """The lock file does not exist."""


class StaleLockError(InputError):
    """The lock file was resolved from another request."""


class GetLock(Protocol):
    """Returns a request's lock, by reading its file or by resolving it."""

    def __call__(self, request: Request[E]) -> Lock[E]: ...


@dataclass(frozen=True)
class ImageLocks:
    """All the locks that one image is built from."""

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
        return Target(self.cell.python, self.platform, self.system.metadata["glibc"])

    @property
    def digest(self) -> str:
        parts = (self.flavor_system, self.python, self.flavor_wheels, self.nvcc)
        return sha256_json([lock.digest for lock in parts if lock])

    def without(self, names: Collection[str]) -> "ImageLocks":
        """These locks without the wheels that a user's requirements replace."""

        def less(lock: Lock[Wheel]) -> Lock[Wheel]:
            return replace(lock, entries=tuple(wheel for wheel in lock.entries if wheel.name not in names))

        return replace(self, wheels=less(self.wheels), flavor_wheels=less(self.flavor_wheels))


def read_existing(request: Request[E]) -> Lock[E] | None:
    return read_lock(request.path, cast(type[E], request.kind)) if request.path.exists() else None


def read_current(request: Request[E]) -> Lock[E]:
    lock = read_existing(request)
    if lock is None:
        raise MissingLockError(f"there is no lock {request.path} yet.", "run `torchkiln lock` for this cell.")
    if not request.matches(lock):
        raise StaleLockError(
            f"the lock {request.path} is stale: what it was resolved from has changed.",
            "run `torchkiln lock`, and commit the result.",
        )
    return lock


def collect_locks(
    project: Project, cell: Cell, flavor: str, platform: Platform, get_lock: GetLock = read_current
) -> ImageLocks:
    project.matrix.flavor(flavor)
    if platform not in cell.platforms:
        others = [other.name for other in project.matrix.cells if platform in other.platforms]
        raise InputError(f"{cell.name} has no CUDA wheels for {platform}.", f"use one of: {', '.join(others)}.")
    system = flavor_system = get_lock(system_request(project, BASE_FLAVOR, platform))
    target = Target(cell.python, platform, system.metadata["glibc"])
    python_lock = project.lockfiles / f"python/{cell.python}-{platform}.txt"
    python = get_lock(CondaRequest(python_lock, platform, (f"python={cell.python}",)))
    micromamba = get_lock(tool_request(project, "micromamba", platform))
    # Any Python and any base will do for a program that is one static binary.
    uv = get_lock(
        WheelRequest(project.lockfiles / f"tools/uv-{platform}.txt", Target("3.12", platform, "2.28"), ("uv",))
    )
    wheels = flavor_wheels = get_lock(wheels_request(project, cell, BASE_FLAVOR, target))
    if flavor != BASE_FLAVOR:
        flavor_system = get_lock(system_request(project, flavor, platform, system))
        flavor_wheels = get_lock(wheels_request(project, cell, flavor, target, wheels))
    return ImageLocks(cell, flavor, platform, system, python, micromamba, uv, wheels, flavor_system, flavor_wheels)


def with_nvcc(project: Project, locks: ImageLocks, get_lock: GetLock = read_current) -> ImageLocks:
    return replace(locks, nvcc=get_lock(nvcc_request(project, locks.cell, locks.platform)))


def lock_state(project: Project, cell: Cell) -> Literal["locked", "unlocked", "stale"]:
    try:
        collect_locks(project, cell, BASE_FLAVOR, cell.platforms[0])
    except MissingLockError:
        return "unlocked"
    except StaleLockError:
        return "stale"
    return "locked"
