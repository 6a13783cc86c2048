"""The inputs that each lock file is resolved from. A lock is stale when its request has changed."""

import tomllib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Generic

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln import digests
from torchkiln.clients.indexes import ExtraSources
from torchkiln.clients.uv import Target
from torchkiln.lock.entries import CondaPackage, Deb, Entry, Wheel
from torchkiln.lock.file import E, Lock
from torchkiln.matrix.model import BASE_FLAVOR, Cell, Platform
from torchkiln.matrix.project import Project

# Any Python and any base will do for a program that is one static binary.
_INSTALLER_PYTHON, _INSTALLER_GLIBC = "3.12", "2.28"
_ADDED_TO_THE_RUNTIME = {"psutil"}


@dataclass(frozen=True)
class Request(Generic[E]):
    path: Path

    kind: ClassVar[type[Entry]]
    # Where files come from never makes a lock stale.
    _NOT_INPUTS: ClassVar[set[str]] = {"path", "sources", "cell"}

    @property
    def inputs(self) -> str:
        return digests.of_value({key: value for key, value in asdict(self).items() if key not in self._NOT_INPUTS})

    def is_met_by(self, lock: Lock[E]) -> bool:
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

    def is_met_by(self, lock: Lock[Wheel]) -> bool:
        """A lock from before the runtime needed a package is still current, if it has that package anyway."""
        locked = _ADDED_TO_THE_RUNTIME.intersection(wheel.name for wheel in lock.entries)
        earlier = replace(self, requirements=tuple(text for text in self.requirements if text not in locked))
        return lock.inputs in (self.inputs, earlier.inputs)


def system(project: Project, flavor: str, platform: Platform, below: Lock[Deb] | None = None) -> DebRequest:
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


def python(project: Project, version: str, platform: Platform) -> CondaRequest:
    return CondaRequest(project.lockfiles / "python" / f"{version}-{platform}.txt", platform, (f"python={version}",))


def tool(project: Project, name: str, platform: Platform) -> CondaRequest:
    return CondaRequest(project.lockfiles / "tools" / f"{name}-{platform}.txt", platform, (name,))


def nvcc(project: Project, cell: Cell, platform: Platform) -> CondaRequest:
    """Without the `cuda-nvcc` package's own gcc, and without the libraries that torch's wheels bring."""
    specs = ("cuda-nvcc-impl", "cuda-driver-dev", "cuda-profiler-api", "ninja", "make", f"cuda-version={cell.cuda}")
    return CondaRequest(project.lockfiles / "nvcc" / f"{cell.cuda}-{platform}.txt", platform, specs)


def uv(project: Project, platform: Platform) -> WheelRequest:
    target = Target(_INSTALLER_PYTHON, platform, _INSTALLER_GLIBC)
    return WheelRequest(project.lockfiles / "tools" / f"uv-{platform}.txt", target, ("uv",))


def wheels(project: Project, cell: Cell, flavor: str, target: Target, below: Lock[Wheel] | None = None) -> WheelRequest:
    matrix = project.matrix
    wanted = [*matrix.flavor(BASE_FLAVOR).requirements, *matrix.flavor(flavor).requirements]
    if cell.has_runtime:
        wanted += tomllib.loads((project.runtime / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [text for text in wanted if canonicalize_name(Requirement(text).name) not in cell.without]
    build = f"+{cell.cuda_tag}" if cell.index == "pytorch" else ""
    wanted += [f"torch=={cell.torch}{build}", f"torchvision=={cell.torchvision}{build}"]
    return WheelRequest(
        project.lockfiles / cell.name / f"{flavor}-{target.platform}.txt",
        target,
        tuple(sorted(set(wanted))),
        tuple(sorted({*cell.constraints, *(below.pins if below else ())})),
        cell,
        ExtraSources(matrix.image.indexes),
    )
