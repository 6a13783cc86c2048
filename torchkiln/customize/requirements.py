"""A user's requirements, locked against a cell's pins."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from packaging.requirements import Requirement

from torchkiln import progress
from torchkiln.clients.pypi import ExtraSources, SourceOnlyError, indexes_for, is_pytorch_index
from torchkiln.customize.conda_packages import with_conda_mapped
from torchkiln.customize.project_files import read_requirements
from torchkiln.customize.requirements_file import RequirementsFile
from torchkiln.customize.solving import (
    BUILT_KEY,
    DIRECT_KEY,
    REMOVES_KEY,
    OtherTorchError,
    Solver,
    applies,
    file_constraints,
    find_conflicts,
    for_image,
    is_pinned,
    source_of,
    source_of_pin,
    without_cuda_suffix,
)
from torchkiln.customize.source_wheels import COMMITTED, Source, SourceTree, SourceWheels, WheelFolders, source_digest
from torchkiln.errors import BuilderError
from torchkiln.files import sha256_json
from torchkiln.lock.locker import Locker, UnsatisfiableError
from torchkiln.lock.requests import (
    CondaRequest,
    ImageLocks,
    MissingLockError,
    StaleLockError,
    WheelRequest,
    collect_locks,
    read_existing,
)
from torchkiln.lockfile import Lock, Wheel
from torchkiln.matrix.model import BASE_FLAVOR, Cell, Image
from torchkiln.matrix.project import BUILT_IN_ROOT, Project

BuildInCell = Callable[["Requirements", ImageLocks, SourceTree, Path], Path]
_CONDA_KEY, _SKIPPED = "conda", "-"


def sources_of(file: RequirementsFile, image: Image) -> ExtraSources:
    def others(urls: list[str]) -> tuple[str, ...]:
        # torch comes from where the cell and the mirror profile say.
        return tuple(url for url in urls if not is_pytorch_index(url))

    return ExtraSources(
        (*image.indexes, *others(file.extra_indexes)),
        others(file.find_links),
        next(iter(others([file.index] if file.index else [])), None),
        tuple(file.trusted_hosts),
        # Never with a private index: a package that it has must not come from the public one.
        search_all=bool(others(file.extra_indexes)) and not image.indexes,
        prereleases=file.prereleases,
        overrides=tuple(file.overrides),
    )


@dataclass(frozen=True)
class Requirements:
    project: Project
    path: Path
    extras: Sequence[str] = ()
    groups: Sequence[str] = ()
    _told: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of(cls, project: Project, named: Path | None) -> "Requirements | None":
        """The file that the user named, or else the matrix's. A name may end in extras: `pyproject.toml[train]`."""
        image = project.matrix.image
        own = project.root / image.requirements if image.requirements else None
        if named and (found := re.fullmatch(r"(.+)\[([\w, .-]*)\]", str(named))) and not named.exists():
            return cls(project, Path(found[1]), re.findall(r"[\w.-]+", found[2]))
        if own and (not named or named.resolve() == own.resolve()):
            return cls(project, named or own, image.extras, image.groups)
        return cls(project, named) if named else None

    @cached_property
    def file(self) -> RequirementsFile:
        return read_requirements(self.path, self.extras, self.groups)

    @property
    def folder(self) -> Path:
        """The locks go beside the file, to be committed with it."""
        return self.path.resolve().with_name(re.sub(r"\.(txt|toml|lock|ya?ml|py|cfg)$", "", self.path.name) + ".locks")

    @property
    def workspace(self) -> Path:
        is_inside = self.path.resolve().is_relative_to(self.project.root)
        return self.project.root if is_inside else self.path.resolve().parent

    def sources(self, locks: ImageLocks) -> ExtraSources:
        sources = sources_of(self.file, self.project.matrix.image)
        return replace(sources, find_links=(*WheelFolders(self.folder, locks).urls(), *sources.find_links))

    def request(self, locks: ImageLocks) -> WheelRequest:
        cell, file = locks.cell, self.file
        wanted = [str(without_cuda_suffix(line.requirement, cell)) for line in file.lines]
        wanted += [pin for pin in locks.wheels.pins if pin.startswith(("torch==", "torchvision=="))]
        also = [[source_digest(direct.address), direct.extras, direct.marker, direct.hashes] for direct in file.direct]
        rest = [also, file.prereleases, sorted(sorted(line.hashes) for line in file.lines if line.hashes)]
        settings = {line.name: line.config_settings for line in file.lines if line.config_settings}
        settings |= {source_digest(each.address): each.config_settings for each in file.direct if each.config_settings}
        rest += filter(None, [settings, self.project.matrix.image.build_env, file.overrides, file.conda])
        return _RequirementsRequest(
            self._lock_path(locks),
            locks.target,
            tuple(sorted(set(wanted))),
            tuple(sorted({*file_constraints(file, cell), *locks.flavor_wheels.pins})),
            cell,
            self.sources(locks),
            sha256_json(rest),
        )

    def _lock_path(self, locks: ImageLocks) -> Path:
        return self.folder / f"{locks.cell.name}-{locks.flavor}-{locks.platform}.txt"

    def conda_request(self, locks: ImageLocks, lock: Lock[Wheel]) -> CondaRequest | None:
        """For the programs of an environment.yml."""
        specs = tuple(lock.metadata.get(_CONDA_KEY, "").split())
        return CondaRequest(self.folder / f"conda-{locks.platform}.txt", locks.platform, specs) if specs else None

    def update(self, locks: ImageLocks, locker: Locker, build: BuildInCell) -> Lock[Wheel]:
        def resolve(keep: list[Wheel]) -> Lock[Wheel]:
            if old := read_existing(request):
                self._restore_kept(locks, old, keep, locker, build)
            # Every flavor gets the versions that the first one has, where it can.
            if first := locker.resolved.get(self._lock_path(replace(locks, flavor=BASE_FLAVOR))):
                with suppress(UnsatisfiableError):
                    return self._solve(locks, [*keep, *first.entries], locker, build, held=first.pins)
            try:
                lock = self._solve(locks, keep, locker, build)
            except UnsatisfiableError as error:
                raise UnsatisfiableError(error.cause, self._suggest_fix(locks, locker, error)) from None
            self._report_changed_pins(locks, lock)
            return lock

        lock = locker.update(request := self.request(locks), resolve)
        if programs := self.conda_request(locks, lock):
            locker.update(programs)
        return lock

    def restore(self, locks: ImageLocks, lock: Lock[Wheel], locker: Locker, build: BuildInCell) -> None:
        """Makes the locked wheels again that are built from source, and that a clone lacks."""
        own, sources = self._source_wheels(locks, locker, build), self._built_from(locks, lock)
        for wheel, source in sources.items():
            own.restore(wheel, source, lock.metadata.get(BUILT_KEY + wheel.name, COMMITTED).split())

    def _restore_kept(
        self, locks: ImageLocks, old: Lock[Wheel], keep: list[Wheel], locker: Locker, build: BuildInCell
    ) -> None:
        """Before locking again, so that a repository stays at its commit unless it is to be upgraded."""
        own = self._source_wheels(locks, locker, build)
        for wheel, source in self._built_from(locks, old).items():
            inputs = old.metadata.get(BUILT_KEY + wheel.name, COMMITTED).split()
            if wheel not in keep:
                own.forget(source)
            elif f"key={source_digest(source.name)}" in inputs:
                own.restore(wheel, source, inputs)

    def _built_from(self, locks: ImageLocks, lock: Lock[Wheel]) -> dict[Wheel, Source]:
        file = for_image(self.file, locks.cell.python, locks.platform)
        direct = dict(zip(lock.metadata.get(DIRECT_KEY, "").split(), map(source_of, self.file.direct), strict=False))
        by_key = {f"key={source_digest(each.address)}": source_of(each) for each in file.direct}
        found = {}
        for wheel in lock.entries:
            if wheel.name in direct or BUILT_KEY + wheel.name in lock.metadata:
                key = lock.metadata.get(BUILT_KEY + wheel.name, "").partition(" ")[0]
                pin = f"{wheel.name}=={wheel.version.partition('+')[0]}"
                found[wheel] = by_key.get(key) or direct.get(wheel.name) or source_of_pin(file, pin)
        return found

    def _report_changed_pins(self, locks: ImageLocks, lock: Lock[Wheel]) -> None:
        moved = {old: new for old, new in replaced_wheels(locks, lock).items() if old in locks.wheels.entries}
        each = [f"{old.name} {old.version} -> {new.version if new else '-'}" for old, new in moved.items()]
        if new := [text for text in each if text not in self._told]:
            self._told.update(new)
            progress.note(f"{self.path.name} changes the cell's pins: {', '.join(new)}")

    def names_to_import(self, lock: Lock[Wheel]) -> list[str]:
        """The packages that the file names, and that the image has."""
        direct = zip(lock.metadata.get(DIRECT_KEY, "").split(), self.file.direct, strict=False)
        names = [*(line.name for line in self.file.lines if line.imports), *(name for name, at in direct if at.imports)]
        return [wheel.name for wheel in lock.entries if wheel.name in names]

    def _source_wheels(self, locks: ImageLocks, locker: Locker, build: BuildInCell | None) -> SourceWheels:
        indexes = indexes_for(locker.mirrors, self.sources(locks), locks.cell)
        env, in_cell = self.project.matrix.image.build_env, partial(build, self, locks) if build else None
        return SourceWheels(WheelFolders(self.folder, locks), self.workspace, env, indexes, locker.store, in_cell)

    def _solve(
        self,
        locks: ImageLocks,
        keep: Sequence[Wheel],
        locker: Locker,
        build: BuildInCell | None,
        held: Sequence[str] = (),
    ) -> Lock[Wheel]:
        python, platform = locks.cell.python, locks.platform
        file, programs = with_conda_mapped(self.file, self.path, platform, locker.mirrors, locker.store)
        own = self._source_wheels(locks, locker, build)
        solver = Solver(self.project, for_image(file, python, platform), locks, self.request(locks), locker, own)
        lock, names = solver.solve(keep, held)
        direct = [names.pop(0) if applies(each.marker, python, platform) else _SKIPPED for each in file.direct]
        header = {DIRECT_KEY: " ".join(direct), _CONDA_KEY: " ".join(programs), **lock.metadata}
        return replace(lock, metadata={name: value for name, value in header.items() if value})

    def _suggest_fix(self, failed: ImageLocks, locker: Locker, error: UnsatisfiableError) -> str:
        loosen = f"loosen or remove that in {self.path}"
        if isinstance(error, OtherTorchError):
            loosen = f"pin that version in {self.path}, if you want it"
        for text in failed.cell.constraints:
            if re.search(rf"(?<![\w-]){re.escape(Requirement(text).name)}[<>=!~ ]", error.output):
                loosen += f", or change `{text}` in the cell's `constraints` in the matrix and run `torchkiln lock`"
        own = self.project.matrix.newest_first()
        if isinstance(error, OtherTorchError):
            if cell := next((cell for cell in own if cell.torch == error.version), None):
                return f"use the cell {cell.name}; or {loosen}."
            return f"{self._add(error.version)}; or {loosen}."
        if cell := next((cell for cell in own if self._resolves(cell, failed, locker)), None):
            return f"use the cell {cell.name}, where the file resolves; or {loosen}."
        shipped = [cell for cell in Project.load(BUILT_IN_ROOT).matrix.newest_first() if cell not in own]
        for cell in (*own, *shipped):
            if self._has_the_wanted_torch(cell, failed) and self._resolves(cell, failed, locker) is None:
                how = f"try the cell {cell.name}, which has that torch" if cell in own else self._add(cell.name)
                return f"{how}; or {loosen}."
        lines = for_image(self.file, failed.cell.python, failed.platform).lines
        pins = [str(line.requirement) for line in lines if line.name == "torch" and is_pinned(line.requirement)]
        needs = re.findall(r"\btorch==(\d+\.\d+\.\d+)", " ".join([*pins, error.output]))
        if version := next((version for version in needs if version != failed.cell.torch), None):
            return f"{self._add(version)}; or {loosen}."
        return f"no other cell is known to fit: {loosen}."

    def _add(self, name: str) -> str:
        if not self.path.resolve().is_relative_to(self.project.root):
            return f"run `torchkiln init --requirements {self.path}`, which makes the cell for torch {name}"
        return f"run `torchkiln add {name} --default`, and use that cell"

    def _has_the_wanted_torch(self, cell: Cell, failed: ImageLocks) -> bool:
        """Whether the conflict was over torch and `cell` has the required version. This needs no lock."""
        lines = for_image(self.file, cell.python, failed.platform).lines
        here, there = (find_conflicts(lines, each, each.torch_pins) for each in (failed.cell, cell))
        other_cuda = any(
            "+cu" in str(line.requirement) and f"+{cell.cuda_tag}" not in str(line.requirement) for line in lines
        )
        return bool(here) and not there and not other_cuda

    def _resolves(self, cell: Cell, failed: ImageLocks, locker: Locker) -> bool | None:
        """Whether the file resolves in `cell`, or None if finding out would need a lock or a source build."""
        if cell == failed.cell or failed.platform not in cell.platforms:
            return False
        try:
            locks = collect_locks(self.project, cell, failed.flavor, failed.platform)
            with progress.silenced():
                self._solve(locks, [], locker, None)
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
