"""A user's requirements, locked against a cell's pins."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from packaging.requirements import Requirement

from torchkiln import progress
from torchkiln.clients.pypi import ExtraSources, SourceOnlyError, indexes_for
from torchkiln.customize.requirements_file import RequirementsFile
from torchkiln.customize.solving import (
    DIRECT_KEY,
    REMOVES_KEY,
    Solver,
    file_constraints,
    find_conflicts,
    wheel_links,
    without_cuda_suffix,
)
from torchkiln.customize.source_wheels import SourceTree, SourceWheels, source_digest
from torchkiln.errors import BuilderError, InputError
from torchkiln.files import sha256_json
from torchkiln.lock.locker import Locker, UnsatisfiableError
from torchkiln.lock.requests import ImageLocks, MissingLockError, StaleLockError, WheelRequest, collect_locks
from torchkiln.lockfile import Lock, Wheel
from torchkiln.matrix.mirrors import PYTORCH_INDEX
from torchkiln.matrix.model import Cell
from torchkiln.matrix.project import BUILT_IN_ROOT, Project

BuildInCell = Callable[["Requirements", ImageLocks, SourceTree, Path], Path]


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

    def sources(self, locks: ImageLocks) -> ExtraSources:
        def others(urls: list[str]) -> tuple[str, ...]:
            # torch comes from where the cell and the mirror profile say.
            return tuple(url for url in urls if not url.startswith(PYTORCH_INDEX.removesuffix("/{cuda}")))

        file = self.file
        return ExtraSources(
            (*self.project.matrix.image.indexes, *others(file.extra_indexes)),
            (*wheel_links(self.folder / "wheels", locks), *others(file.find_links)),
            next(iter(others([file.index] if file.index else [])), None),
            tuple(file.trusted_hosts),
            # Never with a private index: a package that it has must not come from the public one.
            search_all=bool(others(file.extra_indexes)) and not self.project.matrix.image.indexes,
        )

    def request(self, locks: ImageLocks) -> WheelRequest:
        cell, file = locks.cell, self.file
        wanted = [str(without_cuda_suffix(line.requirement, cell)) for line in file.lines]
        wanted += [pin for pin in locks.wheels.pins if pin.startswith(("torch==", "torchvision=="))]
        also = [[source_digest(direct.address), direct.extras, direct.marker, direct.hashes] for direct in file.direct]
        rest = [also, file.prereleases, sorted(sorted(line.hashes) for line in file.lines if line.hashes)]
        settings = {line.name: line.config_settings for line in file.lines if line.config_settings}
        settings |= {source_digest(each.address): each.config_settings for each in file.direct if each.config_settings}
        rest += filter(None, [settings, self.project.matrix.image.build_env])
        return _RequirementsRequest(
            self.folder / f"{cell.name}-{locks.flavor}-{locks.platform}.txt",
            locks.target,
            tuple(sorted(set(wanted))),
            tuple(sorted({*file_constraints(file, cell), *locks.flavor_wheels.pins})),
            cell,
            replace(self.sources(locks), prereleases=file.prereleases),
            sha256_json(rest),
        )

    def update(self, locks: ImageLocks, locker: Locker, build: BuildInCell) -> Lock[Wheel]:
        def resolve(keep: list[Wheel]) -> Lock[Wheel]:
            try:
                return self._solve(locks, keep, locker, build)
            except UnsatisfiableError as error:
                raise InputError(error.cause, self._suggest_fix(locks, locker, error)) from None

        return locker.update(self.request(locks), resolve)

    def report_changed_pins(self, locks: ImageLocks, lock: Lock[Wheel]) -> None:
        if moved := replaced_wheels(locks, lock):
            each = (f"{old.name} {old.version} -> {new.version if new else '-'}" for old, new in moved.items())
            progress.note(f"{self.path.name} changes the cell's pins: {', '.join(each)}")

    def names_to_import(self, lock: Lock[Wheel]) -> list[str]:
        """The packages that the file names."""
        direct = zip(lock.metadata.get(DIRECT_KEY, "").split(), self.file.direct, strict=False)
        return [*(line.name for line in self.file.lines if line.imports), *(name for name, at in direct if at.imports)]

    def _solve(
        self, locks: ImageLocks, keep: Sequence[Wheel], locker: Locker, build: BuildInCell | None
    ) -> Lock[Wheel]:
        indexes = indexes_for(locker.mirrors, self.sources(locks), locks.cell)
        env, in_cell = self.project.matrix.image.build_env, partial(build, self, locks) if build else None
        own = SourceWheels(self.folder / "wheels", locks, env, indexes, locker.store, in_cell)
        return Solver(self.project, self.file, locks, self.request(locks), locker, own).solve(keep)

    def _suggest_fix(self, failed: ImageLocks, locker: Locker, error: UnsatisfiableError) -> str:
        loosen = f"loosen or remove that in {self.path}"
        for text in failed.cell.constraints:
            if re.search(rf"(?<![\w-]){re.escape(Requirement(text).name)}[<>=!~ ]", error.output):
                loosen += f", or change `{text}` in the cell's `constraints` in the matrix and run `torchkiln lock`"
        own = self.project.matrix.newest_first()
        if cell := next((cell for cell in own if self._resolves(cell, failed, locker)), None):
            return f"use the cell {cell.name}, where the file resolves; or {loosen}."
        shipped = [cell for cell in Project.load(BUILT_IN_ROOT).matrix.newest_first() if cell not in own]
        for cell in (*own, *shipped):
            if self._has_the_wanted_torch(cell, failed) and self._resolves(cell, failed, locker) is None:
                how = f"try the cell {cell.name}" if cell in own else f"add torchkiln's cell {cell.name} to your matrix"
                return f"{how}, which has that torch; or {loosen}."
        return f"no other cell is known to fit: {loosen}."

    def _has_the_wanted_torch(self, cell: Cell, failed: ImageLocks) -> bool:
        """Whether the conflict was over torch and `cell` has the required version. This needs no lock."""
        lines, platform = self.file.lines, failed.platform
        here, there = (find_conflicts(lines, each, platform, each.torch_pins) for each in (failed.cell, cell))
        return bool(here) and not there

    def _resolves(self, cell: Cell, failed: ImageLocks, locker: Locker) -> bool | None:
        """Whether the file resolves in `cell`, or None if finding out would need a lock or a source build."""
        if cell == failed.cell or failed.platform not in cell.platforms:
            return False
        try:
            self._solve(collect_locks(self.project, cell, failed.flavor, failed.platform), [], locker, None)
        except (MissingLockError, StaleLockError, SourceOnlyError):
            return None
        except BuilderError:
            return False
        return True


def replaced_wheels(locks: ImageLocks, lock: Lock[Wheel]) -> dict[Wheel, Wheel | None]:
    """The cell's wheels that the requirements' lock replaces or removes, each with its replacement or None."""
    other = {wheel.name: wheel for wheel in lock.difference(locks.flavor_wheels)}
    removed = {*other, *lock.metadata.get(REMOVES_KEY, "").split()}
    return {wheel: other.get(wheel.name) for wheel in locks.flavor_wheels.entries if wheel.name in removed}


def tag_suffix(project: Project, path: Path | None) -> str:
    """The tag suffix for a --requirements file. It is unique among the files of one project."""
    if path is None:
        return ""
    inside = path.resolve().is_relative_to(project.root)
    name = (path.resolve().relative_to(project.root).as_posix() if inside else path.name).removesuffix(".txt")
    plain = "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:40].strip("-")
    return "".join(f"-{part}" for part in (plain, "" if plain == name else sha256_json(name)[:6]) if part)


@dataclass(frozen=True)
class _RequirementsRequest(WheelRequest):
    rest_of_the_file: str = ""
    """A digest of the file's URLs, hashes and build settings."""
