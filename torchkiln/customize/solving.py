"""Choosing the versions of a user's requirements: those that pip would install into the cell."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchkiln.clients.pypi import ALL_PACKAGES, SourceOnlyError
from torchkiln.customize.requirements_file import RequirementLine, RequirementsFile
from torchkiln.customize.source_wheels import Source, SourceWheels, cell_folder
from torchkiln.errors import InputError
from torchkiln.files import sha256_file
from torchkiln.lock.locker import Locker, UnsatisfiableError, resolve_wheels
from torchkiln.lock.requests import ImageLocks, WheelRequest, wheels_request
from torchkiln.lockfile import Lock, Wheel
from torchkiln.matrix.model import Cell, Platform
from torchkiln.matrix.project import Project

_FIXED = r"torch|torchvision|triton|cuda-toolkit|nvidia-(?!ml-py).*"


def _marker_applies(requirement: Requirement, cell: Cell, platform: Platform) -> bool:
    """Evaluate the requirement's marker for the image, not for the machine that builds it."""
    image = {
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": platform,
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "python_version": cell.python,
        "python_full_version": f"{cell.python}.99",
    }
    return requirement.marker is None or requirement.marker.evaluate(image)


def without_cuda_suffix(requirement: Requirement, cell: Cell) -> Requirement:
    """Drop the CUDA suffix: PyPI's `torch==2.14.1` is the build that PyTorch's index calls `2.14.1+cu130`."""
    if cell.index == "pytorch" or not requirement.name.lower().startswith("torch"):
        return requirement
    plain = copy.copy(requirement)
    plain.specifier = SpecifierSet(str(requirement.specifier).replace(f"+{cell.cuda_tag}", ""))
    return plain


def fixed_wheels(wheels: Iterable[Wheel]) -> list[Wheel]:
    """The wheels that define a cell: torch and CUDA. A user's requirements may change any other pin."""
    return [wheel for wheel in wheels if re.fullmatch(_FIXED, wheel.name)]


def file_constraints(file: RequirementsFile, cell: Cell) -> list[str]:
    torch = Version(cell.torch)
    # Later torchaudio wheels do not declare which torch and CUDA they are built for.
    audio = f"torchaudio<{torch.major}.{torch.minor + 1}"
    return [*(str(without_cuda_suffix(line.requirement, cell)) for line in file.constraints), audio]


def find_conflicts(
    lines: Iterable[RequirementLine], cell: Cell, platform: Platform, pins: Mapping[str, str]
) -> list[str]:
    """One sentence for each line that rules out a pin."""
    return [
        f"{line.location} requires {line.requirement}, and {cell.name} has {line.name}=={pins[line.name]}"
        for line in lines
        if line.name in pins
        and _marker_applies(line.requirement, cell, platform)
        and not without_cuda_suffix(line.requirement, cell).specifier.contains(
            Version(pins[line.name]), prereleases=True
        )
    ]


DIRECT_KEY, REMOVES_KEY = "direct", "removes"
"""Header keys of the lock: the packages that the file gives by URL, in order, and the cell's removed packages."""
_NO_WHEEL_OUTPUT = r"no usable wheels|no wheels with a matching|Wheels are required"
_MAX_SOURCE_BUILDS = 3


@dataclass
class Solver:
    project: Project
    file: RequirementsFile
    locks: ImageLocks
    request: WheelRequest
    locker: Locker
    source_wheels: SourceWheels
    built: list[Wheel] = field(default_factory=list)

    def solve(self, keep: Sequence[Wheel]) -> Lock[Wheel]:
        """Raises SourceOnlyError if `source_wheels` may not build."""
        cell, cell_wheels = self.locks.cell, self.locks.flavor_wheels
        fixed = fixed_wheels(cell_wheels.entries)
        lines = [*self.file.lines, *self.file.constraints]
        pins = cell.torch_pins | {wheel.name: wheel.version for wheel in fixed}
        if found := find_conflicts(lines, cell, self.locks.platform, pins):
            raise UnsatisfiableError(";\n".join(found) + ".", "")
        direct, wanted = [], list(self.request.requirements)
        for each in self.file.direct:
            direct.append(wheel := self._build(Source(each.address, each.location, each.hashes, each.config_settings)))
            wanted.append(f"{wheel.name}{each.extras}=={wheel.version}" + (each.marker and f"; {each.marker}"))
        limits = (*file_constraints(self.file, cell), *cell.constraints, *(wheel.pin for wheel in fixed))
        request = replace(self.request, requirements=tuple(wanted), constraints=limits)
        entries = self._resolve(request, [*keep, *cell_wheels.entries])
        metadata = {DIRECT_KEY: " ".join(wheel.name for wheel in direct)}
        versions = {wheel.name: wheel.version for wheel in cell_wheels.entries}
        if any(versions.get(wheel.name, wheel.version) != wheel.version for wheel in entries):
            entries = self._resolve_with_cell(request, entries, keep)
            metadata[REMOVES_KEY] = " ".join(sorted(versions.keys() - {wheel.name for wheel in entries}))
        finished = tuple(wheel if wheel in direct else self._match_the_file(wheel) for wheel in entries)
        return Lock(self.request.inputs, finished, {name: value for name, value in metadata.items() if value})

    def _resolve_with_cell(
        self, request: WheelRequest, chosen: Sequence[Wheel], keep: Sequence[Wheel]
    ) -> Sequence[Wheel]:
        """One of the cell's pins has changed, so resolve its other libraries again, changing as few as possible."""
        locks, taken = self.locks, {wheel.name for wheel in chosen}
        whole = wheels_request(self.project, locks.cell, locks.flavor, locks.target).requirements
        named = {canonicalize_name(Requirement(text).name) for text in request.requirements}
        request = replace(request, requirements=(*request.requirements, *whole))
        preferred = [*(wheel for wheel in (*keep, *locks.flavor_wheels.entries) if wheel.name not in taken), *chosen]
        held = (*request.constraints, *(wheel.pin for wheel in chosen if wheel.name in named))
        try:
            return self._resolve(replace(request, constraints=held), preferred)
        except UnsatisfiableError:
            return self._resolve(request, preferred)

    def _resolve(self, request: WheelRequest, preferred: Sequence[Wheel]) -> Sequence[Wheel]:
        def attempt(only_binary: Iterable[str]) -> Sequence[Wheel]:
            links = (*wheel_links(self.source_wheels.folder, self.locks), *request.sources.find_links)
            now = replace(request, sources=replace(request.sources, find_links=tuple(dict.fromkeys(links))))
            # Later ones win: wheels built here over the index's of the same version, and the cell's over both.
            pins = {wheel.pin for wheel in preferred}
            names = {wheel.name for wheel in self.built}
            cell_wheels = [wheel for wheel in self.locks.flavor_wheels.entries if wheel.pin in pins]
            files = [*(wheel for wheel in preferred if wheel.name not in names), *self.built, *cell_wheels]
            locker = self.locker
            return resolve_wheels(now, files, locker.mirrors, locker.store, locker.resolver, tuple(only_binary)).entries

        # Wheels first: on a conflict, the resolver would backtrack through every old source distribution.
        try:
            entries = attempt([ALL_PACKAGES])
            if self.file.prefer_binary or ALL_PACKAGES in self.file.only_binary:
                return entries
        except UnsatisfiableError as error:
            if not re.search(_NO_WHEEL_OUTPUT, error.output):
                raise
        builds = Counter[str]()
        while True:
            try:
                return attempt(self.file.only_binary)
            except SourceOnlyError as error:
                pins = error.pins
            for pin in pins:
                builds[name := pin.partition("==")[0]] += 1
                if builds[name] > _MAX_SOURCE_BUILDS:
                    raise InputError(
                        f"{_MAX_SOURCE_BUILDS} builds of {name} from source gave no version that fits.",
                        f"pin the version that you want, or add the line `--only-binary {name}`.",
                    )
                self._build(self._source(pin))

    def _source(self, pin: str) -> Source:
        line = next((line for line in self.file.lines if line.name == pin.partition("==")[0]), None)
        if not line:
            return Source(pin, "a dependency")
        return Source(pin, line.location, tuple(sorted(line.hashes)), line.config_settings)

    def _build(self, source: Source) -> Wheel:
        if not (path := self.source_wheels.get_or_build(source)):
            raise SourceOnlyError([source.name])
        self.built.append(wheel := Wheel.named(path.name, path.stat().st_size, sha256_file(path)))
        return wheel

    def _match_the_file(self, wheel: Wheel) -> Wheel:
        """Rebuild a locally built wheel whose settings changed. Check any other against the file's hashes."""
        source = self._source(f"{wheel.name}=={wheel.version.partition('+')[0]}")
        if (cell_folder(self.source_wheels.folder, self.locks) / wheel.filename).exists():
            return self._build(source)
        if (self.source_wheels.folder / wheel.filename).exists():
            is_plain = not (source.config_settings or source.hashes or self.source_wheels.had_settings(wheel.filename))
            return wheel if is_plain else self._build(source)
        if source.hashes and wheel.sha256 not in source.hashes:
            raise InputError(
                f"{source.location} does not list the hash of {wheel.filename}, which the image needs.",
                "generate the file's hashes again for Linux, or remove them: the lock has its own.",
            )
        return wheel


def wheel_links(folder: Path, locks: ImageLocks) -> list[str]:
    return [each.as_uri() for each in (cell_folder(folder, locks), folder) if each.is_dir()]
