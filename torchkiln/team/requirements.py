"""A user's requirements, locked against a cell's pins."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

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
from torchkiln.matrix.project import SHIPPED, Project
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
        return self.path.resolve().with_name(self.path.name.removesuffix(".txt") + ".locks")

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
            # Never beside a private index: a package that it has must not come from the public one.
            like_pip=bool(others(file.extra_indexes)) and not self.project.matrix.image.indexes,
        )

    def request(self, locks: ImageLocks) -> WheelRequest:
        cell, file = locks.cell, self.file
        wanted, constraints = (
            [str(conflicts.for_cell(line.requirement, cell)) for line in lines]
            for lines in (file.lines, file.constraints)
        )
        wanted += [pin for pin in locks.wheels.pins if pin.startswith(("torch==", "torchvision=="))]
        # Later torchaudio wheels no longer say which torch and CUDA they are built for.
        torch = Version(cell.torch)
        constraints.append(f"torchaudio<{torch.major}.{torch.minor + 1}")
        also = [[identity(direct.address), direct.extras, direct.marker, direct.hashes] for direct in file.direct]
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
            raise InputError(error.cause, self._way_out(locks, locker)) from None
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
            made.append(wheel := _entry(own.of(direct.address, direct.where, cell.python, direct.hashes)))
            extra.append(f"{wheel.name}{direct.extras}=={wheel.version}" + (direct.marker and f"; {direct.marker}"))
        tried: set[str] = set()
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
                output = error.output
            for name in source_only:
                if self.project.matrix.image.indexes:
                    raise InputError(
                        f"{name} has no wheel, and by name alone pip could take a public source for a private one.",
                        f"name its archive or repository in {self.path}, as in `{name} @ https://…`.",
                    )
                named = [line for line in lines if line.name == name]
                # Another package's pin on it shows only in the resolver's words.
                pinned = re.findall(rf"depends on {re.escape(name)}([=<>~!][^\s]*\d)", output)[:1]
                specifier = ",".join(filter(None, [*pinned, *(str(line.requirement.specifier) for line in named)]))
                made.append(_entry(own.of(name + specifier, named[0].where if named else str(self.path), cell.python)))
            tried |= source_only

    def _way_out(self, failed: ImageLocks, locker: Locker) -> str:
        loosen = f"loosen or remove that in {self.path}, or move the cell's pin with its `constraints` in the matrix"
        own = self.project.matrix.newest_first()
        if cell := next((cell for cell in own if self._fits(cell, failed, locker)), None):
            return f"use the cell {cell.name}, which fits; or {loosen}."
        others = (cell for cell in Project.load(SHIPPED).matrix.newest_first() if cell not in own)
        if cell := next((cell for cell in others if self._has_the_wanted_torch(cell, failed)), None):
            return f"add torchkiln's cell {cell.name} to your matrix; or {loosen}."
        return f"no other cell fits: {loosen}."

    def _has_the_wanted_torch(self, cell: Cell, failed: ImageLocks) -> bool:
        """All that can be said of a cell without its lock, and only where torch was the trouble."""
        here, there = (
            conflicts.clashes(self.file.lines, of, failed.platform, conflicts.pins_of(of)) for of in (failed.cell, cell)
        )
        return bool(here) and not there

    def _fits(self, cell: Cell, failed: ImageLocks, locker: Locker) -> bool:
        if cell == failed.cell or failed.platform not in cell.platforms:
            return False
        try:
            locks = collect(self.project, cell, failed.flavor, failed.platform)
        except (MissingLockError, StaleLockError):
            return self._has_the_wanted_torch(cell, failed)
        try:
            self._solve(locks, [], locker, may_build=False)
        except UnsatisfiableError as error:
            return bool(re.search(_NO_WHEEL, error.output))
        except BuilderError:
            return False
        return True


def variant(project: Project, path: Path | None) -> str:
    """What a file that the user named adds to the image's tag. Two files of one project never share it."""
    if path is None:
        return ""
    inside = path.resolve().is_relative_to(project.root)
    name = (path.resolve().relative_to(project.root).as_posix() if inside else path.name).removesuffix(".txt")
    plain = "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:40].strip("-")
    return "".join(f"-{part}" for part in (plain, "" if plain == name else digests.of_value(name)[:6]) if part)


@dataclass(frozen=True)
class _RequirementsRequest(WheelRequest):
    rest_of_the_file: str = ""


def _entry(wheel: Path) -> Wheel:
    name, version, _, _ = parse_wheel_filename(wheel.name)
    return Wheel(name, str(version), wheel.name, wheel.stat().st_size, digests.of_file(wheel))
