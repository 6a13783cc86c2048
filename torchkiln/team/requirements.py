"""A user's requirements, locked against a cell's pins."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.utils import parse_wheel_filename

from torchkiln import digests
from torchkiln.clients.indexes import ExtraSources, indexes_for
from torchkiln.errors import BuilderError, InputError
from torchkiln.lock.entries import Wheel
from torchkiln.lock.file import Lock
from torchkiln.lock.image_locks import ImageLocks, MissingLockError, StaleLockError, collect
from torchkiln.lock.locker import Locker
from torchkiln.lock.requests import WheelRequest
from torchkiln.lock.wheels import UnsatisfiableError, resolve_wheels
from torchkiln.matrix.mirrors import PYTORCH_INDEX
from torchkiln.matrix.model import Cell
from torchkiln.matrix.project import Project
from torchkiln.team import conflicts
from torchkiln.team.own_wheels import OwnWheels, identity
from torchkiln.team.requirements_file import RequirementsFile

_NO_WHEEL = r"Wheels are required for `([\w.-]+)`"


@dataclass(frozen=True)
class Requirements:
    project: Project
    path: Path

    @classmethod
    def of(cls, project: Project, named: Path | None) -> "Requirements | None":
        """The file that the user named, or else the matrix's."""
        in_matrix = project.matrix.image.requirements
        path = named or (project.root / in_matrix if in_matrix else None)
        return cls(project, path) if path else None

    @cached_property
    def file(self) -> RequirementsFile:
        return RequirementsFile.read(self.path)

    @property
    def folder(self) -> Path:
        """The locks go beside the file, to be committed with it."""
        return self.path.resolve().with_suffix(".locks")

    @property
    def sources(self) -> ExtraSources:
        def others(urls: list[str]) -> tuple[str, ...]:
            # torch comes from where the cell and the mirror profile say.
            return tuple(url for url in urls if not url.startswith(PYTORCH_INDEX.removesuffix("/{cuda}")))

        file, own = self.file, self.folder / "wheels"
        return ExtraSources(
            (*self.project.matrix.image.indexes, *others(file.extra_indexes)),
            (*([own.as_uri()] if own.is_dir() else []), *others(file.find_links)),
            next(iter(others([file.index] if file.index else [])), None),
            tuple(file.trusted_hosts),
            like_pip=bool(file.extra_indexes),
        )

    def request(self, locks: ImageLocks) -> WheelRequest:
        cell, file = locks.cell, self.file
        wanted, constraints = (
            [str(conflicts.for_cell(line.requirement, cell)) for line in lines]
            for lines in (file.lines, file.constraints)
        )
        wanted += [pin for pin in locks.wheels.pins if pin.startswith(("torch==", "torchvision=="))]
        also = [[identity(direct.address), direct.extras, direct.marker] for direct in file.direct]
        return _RequirementsRequest(
            self.folder / f"{cell.name}-{locks.flavor}-{locks.platform}.txt",
            locks.target,
            tuple(sorted(set(wanted))),
            tuple(sorted({*constraints, *locks.flavor_wheels.pins})),
            cell,
            replace(self.sources, prereleases=file.prereleases),
            digests.of_value(
                [also, file.prereleases, sorted(sorted(line.hashes) for line in file.lines if line.hashes)]
            ),
        )

    def update(self, locks: ImageLocks, locker: Locker) -> Lock[Wheel]:
        request = self.request(locks)
        return locker.update(request, lambda keep: Lock(request.inputs, self._resolve(locks, keep, locker)))

    def _resolve(self, locks: ImageLocks, keep: list[Wheel], locker: Locker) -> tuple[Wheel, ...]:
        try:
            entries = self._solve(locks, keep, locker, may_build=True)
        except UnsatisfiableError as error:
            other = next((cell for cell in self.project.matrix.newest_first() if self._fits(cell, locks, locker)), None)
            loosen = f"loosen or remove that in {self.path}"
            fix = f"use the cell {other.name}, which fits, or {loosen}." if other else f"{loosen}; no other cell fits."
            raise InputError(error.cause, fix) from None
        by_name = {wheel.name: wheel for wheel in entries}
        for line in self.file.lines:
            if line.hashes and line.name in by_name and by_name[line.name].sha256 not in line.hashes:
                raise InputError(
                    f"{line.where} does not list the hash of {by_name[line.name].filename}, which the image needs.",
                    "generate the file's hashes again for Linux, or remove them: the lock has its own.",
                )
        return entries

    def _solve(self, locks: ImageLocks, keep: list[Wheel], locker: Locker, *, may_build: bool) -> tuple[Wheel, ...]:
        cell, lines = locks.cell, [*self.file.lines, *self.file.constraints]
        pins = conflicts.pins_of(cell, locks.flavor_wheels.entries)
        if found := conflicts.clashes(lines, cell, locks.platform, pins):
            raise UnsatisfiableError(";\n".join(found) + ".", "")
        own = OwnWheels(self.folder / "wheels", indexes_for(locker.mirrors, self.sources, cell), locker.store)
        made, extra = [], []
        for direct in self.file.direct:
            made.append(wheel := _entry(own.of(direct.address, direct.where, cell.python)))
            extra.append(f"{wheel.name}{direct.extras}=={wheel.version}" + (direct.marker and f"; {direct.marker}"))
        tried = set()
        while True:
            request = self.request(locks)
            request = replace(request, requirements=(*request.requirements, *extra))
            # Later ones win: the cell's files, and then those made here, over the index's of the same version.
            preferred = {wheel.name: wheel for wheel in (*keep, *made, *locks.flavor_wheels.entries)}
            try:
                return resolve_wheels(
                    request, preferred.values(), locker.mirrors, locker.store, locker.resolver
                ).entries
            except UnsatisfiableError as error:
                source_only = set(re.findall(_NO_WHEEL, error.output)) - tried
                if not source_only or not may_build:
                    raise
            for name in source_only:
                named = [line for line in lines if line.name == name]
                specifier = ",".join(filter(None, (str(line.requirement.specifier) for line in named)))
                made.append(_entry(own.of(name + specifier, named[0].where if named else str(self.path), cell.python)))
            tried |= source_only

    def _fits(self, cell: Cell, failed: ImageLocks, locker: Locker) -> bool:
        if cell == failed.cell or failed.platform not in cell.platforms:
            return False
        try:
            locks = collect(self.project, cell, failed.flavor, failed.platform)
        except (MissingLockError, StaleLockError):
            # All that can be said is whether its torch is the one asked for, where the failed cell's was not.
            def torch_clashes(of: Cell) -> list[str]:
                return conflicts.clashes(self.file.lines, of, failed.platform, conflicts.pins_of(of))

            return bool(torch_clashes(failed.cell)) and not torch_clashes(cell)
        try:
            self._solve(locks, [], locker, may_build=False)
        except UnsatisfiableError as error:
            return bool(re.search(_NO_WHEEL, error.output))
        except BuilderError:
            return False
        return True


def variant(path: Path | None) -> str:
    """What a file that the user named adds to the image's tag."""
    if path is None:
        return ""
    return "-" + ("-".join(re.findall(r"[a-z0-9]+", path.stem.lower()))[:40].strip("-") or "requirements")


@dataclass(frozen=True)
class _RequirementsRequest(WheelRequest):
    rest_of_the_file: str = ""


def _entry(wheel: Path) -> Wheel:
    name, version, _, _ = parse_wheel_filename(wheel.name)
    return Wheel(name, str(version), wheel.name, wheel.stat().st_size, digests.of_file(wheel))
