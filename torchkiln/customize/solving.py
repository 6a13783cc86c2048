"""Choosing the versions of a user's requirements: those that pip would install into the cell."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchkiln import progress
from torchkiln.clients.process import ClientError, try_mirrors
from torchkiln.clients.pypi import ALL_PACKAGES, Indexes, SourceOnlyError, Target, indexes_for, uv_resolve
from torchkiln.clients.store import Store
from torchkiln.customize.overlaps import overwritten_wheels
from torchkiln.customize.requirements_file import RequirementLine, RequirementsFile, UrlRequirement
from torchkiln.customize.source_wheels import Source, SourceWheels
from torchkiln.errors import InputError
from torchkiln.fetch import Fetcher
from torchkiln.lock.locker import FAR_RELEASES, Locker, UnsatisfiableError, resolve_wheels
from torchkiln.lock.requests import ImageLocks, WheelRequest, wheels_request
from torchkiln.lockfile import Lock, Wheel
from torchkiln.matrix.model import Cell, Platform
from torchkiln.matrix.project import Project

DIRECT_KEY, REMOVES_KEY, PROVIDED_KEY, BUILT_KEY = "direct", "removes", "provided", "built-"
"""Header keys of the lock: the packages that the file gives by URL, in order; the cell's removed packages; those that
another wheel stands in for; and, before its name, what a wheel was built from."""
_FIXED = r"torch|torchvision|triton|cuda-toolkit|nvidia-(?!ml-py).*"
_WITH_TORCH = (
    r"(pytorch-)?triton|cuda-(toolkit|bindings)"
    r"|nvidia-(cu(blas|dnn|fft|file|rand|solver|sparse(lt)?)|cuda-(cupti|nvrtc|runtime)|nccl|nv(jitlink|shmem|tx))"
    r"(-cu\d+)?"
)
_NO_WHEEL_OUTPUT = r"no usable wheels|no wheels with a matching|Wheels are required"
_WITHOUT_WHEELS = r"Wheels are required for `([\w.-]+)`|([\w.-]+)[=<>~!][^ ]* (?:has|have) no (?:usable )?wheels"
_MAX_SOURCE_BUILDS = 3
_FAR_MAJORS = 2
"""How far back a library of the image may go, and never to its first releases, before 0.5."""


def applies(marker: Marker | str | None, python: str, platform: Platform, extra: str = "") -> bool:
    """Evaluates a marker for the image, not for the machine that builds it."""
    image = {
        "extra": extra,
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": platform,
        "platform_release": "5.15",
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "python_version": python,
        "python_full_version": f"{python}.99",
    }
    return not marker or Marker(str(marker)).evaluate(image)


def for_image(file: RequirementsFile, python: str, platform: Platform) -> RequirementsFile:
    """The lines whose markers hold. If torch is pinned, as in a lock, its CUDA libraries are the cell's to pin."""

    def kept(lines: list[RequirementLine]) -> list[RequirementLine]:
        found = []
        for line in lines:
            if applies(line.requirement.marker, python, platform):
                (requirement := copy.copy(line.requirement)).marker = None
                found.append(replace(line, requirement=requirement))
        return found

    lines = kept(file.lines)
    if any(line.name == "torch" and is_pinned(line.requirement) for line in lines):
        lines = [line for line in lines if not re.fullmatch(_WITH_TORCH, line.name)]
    direct = [each for each in file.direct if applies(each.marker, python, platform)]
    return replace(file, lines=lines, constraints=kept(file.constraints), direct=direct)


def is_pinned(requirement: Requirement) -> bool:
    return any(each.operator in ("==", "===") and "*" not in each.version for each in requirement.specifier)


def without_cuda_suffix(requirement: Requirement, cell: Cell | None) -> Requirement:
    """PyPI has one build of `torch==2.14.1`, whatever the suffix by which PyTorch's index tells its own apart."""
    if (cell and cell.index == "pytorch") or requirement.name.lower() not in ("torch", "torchvision", "torchaudio"):
        return requirement
    plain = copy.copy(requirement)
    plain.specifier = SpecifierSet(re.sub(r"\+(cu\d+|cpu)\b", "", str(requirement.specifier)))
    return plain


def resolve_alone(
    wanted: Sequence[str], constraints: Sequence[str], target: Target, indexes: list[Indexes], store: Store
) -> tuple[dict[str, str], list[str]]:
    """The versions that these get with no cell, and the packages that are left out for lack of a wheel."""

    def attempt(index: Indexes) -> tuple[dict[str, str], list[str]]:
        sources: list[str] = []
        while True:
            overrides = (*index.extra.overrides, *(f"{name}; sys_platform == 'none'" for name in sources))
            without = replace(index, extra=replace(index.extra, overrides=overrides))
            try:
                with store.scratch() as folder:
                    (folder / "constraints.txt").write_text("\n".join(constraints))
                    pins = uv_resolve(wanted, target, without, folder, [ALL_PACKAGES])
                return dict(pin.split("==") for pin in pins), sources
            except ClientError as failure:
                names = {"".join(each) for each in re.findall(_WITHOUT_WHEELS, " ".join(failure.output.split()))}
                if not (names := names - {*sources, "torch", "torchvision"}):
                    raise
                sources += sorted(names)

    return try_mirrors(indexes, attempt)


def fixed_wheels(wheels: Iterable[Wheel]) -> list[Wheel]:
    """The wheels that define a cell: torch and CUDA. A user's requirements may change any other pin."""
    return [wheel for wheel in wheels if re.fullmatch(_FIXED, wheel.name)]


def file_constraints(file: RequirementsFile, cell: Cell) -> list[str]:
    torch = Version(cell.torch)
    # Later torchaudio wheels do not declare which torch and CUDA they are built for.
    audio = f"torchaudio<{torch.major}.{torch.minor + 1}"
    return [*(str(without_cuda_suffix(line.requirement, cell)) for line in file.constraints), audio]


def find_conflicts(lines: Iterable[RequirementLine], cell: Cell, pins: Mapping[str, str]) -> list[str]:
    """One sentence for each line that rules out a pin."""
    return [
        f"{line.location} requires {line.requirement}, and {cell.name} has {line.name}=={pins[line.name]}"
        for line in lines
        if line.name in pins
        and not without_cuda_suffix(line.requirement, cell).specifier.contains(pins[line.name], prereleases=True)
    ]


def source_of(each: UrlRequirement) -> Source:
    return Source(each.address, each.location, each.hashes, each.config_settings)


def source_of_pin(file: RequirementsFile, pin: str) -> Source:
    line = next((line for line in file.lines if line.name == pin.partition("==")[0]), None)
    if not line:
        return Source(pin, "a dependency")
    # A hash of PyTorch's own build says nothing about PyPI's.
    hashes = () if "+" in str(line.requirement.specifier) else tuple(sorted(line.hashes))
    return Source(pin, line.location, hashes, line.config_settings)


class OtherTorchError(UnsatisfiableError):
    """A requirement's current release needs the torch of `version`."""

    version: str


@dataclass
class Solver:
    project: Project
    file: RequirementsFile
    """From `for_image`."""
    locks: ImageLocks
    request: WheelRequest
    locker: Locker
    source_wheels: SourceWheels
    built: list[Wheel] = field(default_factory=list)

    def solve(self, keep: Sequence[Wheel], held: Sequence[str] = ()) -> tuple[Lock[Wheel], list[str]]:
        """Also returns the names of the file's URLs. Raises SourceOnlyError if `source_wheels` may not build."""
        cell, cell_wheels = self.locks.cell, self.locks.flavor_wheels
        fixed = fixed_wheels(cell_wheels.entries)
        pins = cell.torch_pins | {wheel.name: wheel.version for wheel in fixed}
        if found := find_conflicts([*self.file.lines, *self.file.constraints], cell, pins):
            raise UnsatisfiableError(";\n".join(dict.fromkeys(found)) + ".", "")
        direct = [self._build(source_of(each)) for each in self.file.direct]
        # By its path, since the index may have a release of the same version.
        paths = (self.source_wheels.folders.find(wheel.filename) for wheel in direct)
        named_files = zip(direct, self.file.direct, filter(None, paths), strict=True)
        self._direct = {wheel: f"{wheel.name}{each.extras} @ {path.as_uri()}" for wheel, each, path in named_files}
        self._kept, self._held = {wheel.pin for wheel in keep}, held
        wanted = [str(without_cuda_suffix(line.requirement, cell)) for line in self.file.lines]
        wanted += [*self._direct.values(), *(wheel.pin for wheel in fixed if wheel.name in cell.torch_pins)]
        limits = (*file_constraints(self.file, cell), *cell.constraints, *(wheel.pin for wheel in fixed), *held)
        request = replace(self.request, requirements=tuple(wanted), constraints=limits)
        entries = self._resolve(request, [*keep, *cell_wheels.entries])
        versions = {wheel.name: wheel.version for wheel in cell_wheels.entries}
        removed = set[str]()
        if any(versions.get(wheel.name, wheel.version) != wheel.version for wheel in entries):
            entries = self._resolve_with_cell(request, entries, keep)
            removed = versions.keys() - {wheel.name for wheel in entries}
        entries = [wheel if wheel in direct else self._match_the_file(wheel) for wheel in entries]
        named = {line.name for line in self.file.lines} | {wheel.name for wheel in direct}
        dropped = self._overwritten(entries, removed, named)
        entries = [wheel for wheel in entries if wheel not in dropped]
        metadata = {
            REMOVES_KEY: " ".join(sorted(removed | {wheel.name for wheel in dropped if wheel.name in versions})),
            PROVIDED_KEY: " ".join(sorted(wheel.name for wheel in dropped)),
            **{BUILT_KEY + wheel.name: self.source_wheels.inputs_of(wheel.filename) for wheel in entries},
        }
        header = {name: value for name, value in metadata.items() if value}
        return Lock(self.request.inputs, tuple(entries), header), [wheel.name for wheel in direct]

    def _overwritten(self, entries: Sequence[Wheel], removed: set[str], named: set[str]) -> dict[Wheel, Wheel]:
        locks, locker = self.locks, self.locker
        whole = {wheel.name: wheel for wheel in (*locks.flavor_wheels.entries, *entries) if wheel.name not in removed}
        return overwritten_wheels(
            list(whole.values()),
            fixed=set(fixed_wheels(locks.flavor_wheels.entries)),
            of_the_cell=set(locks.flavor_wheels.entries),
            named=named,
            fetcher=Fetcher(locker.store, locker.mirrors, locks.cell, sources=self._with_links(self.request).sources),
            target=locks.target,
        )

    @cached_property
    def _alone(self) -> dict[str, str]:
        """What the file would get with a torch of its own choice."""
        cell, locker = self.locks.cell, self.locker
        wanted = [
            *(str(without_cuda_suffix(line.requirement, None)) for line in self.file.lines),
            *self._direct.values(),
        ]
        limits = [
            *cell.constraints,
            *(str(without_cuda_suffix(each.requirement, None)) for each in self.file.constraints),
        ]
        indexes = indexes_for(locker.mirrors, self._with_links(self.request).sources, None)
        with suppress(ClientError):
            return resolve_alone(wanted, limits, self.locks.target, indexes, locker.store)[0]
        return {}

    def _require_no_far_fallback(self, pins: Iterable[str]) -> None:
        """A release from years ago fits any torch, since it did not pin one yet."""
        cell, loose = self.locks.cell, {line.name for line in self.file.lines if not is_pinned(line.requirement)}
        loose -= {line.name for line in self.file.lines if is_pinned(line.requirement)} | {"torchaudio"}
        known = self._kept | set(self.locks.flavor_wheels.pins)
        for name, version in (pin.split("==") for pin in pins if pin not in known):
            if name not in loose or Version(version) >= (newest := Version(self._alone.get(name, version))):
                continue
            self._kept.add(f"{name}=={version}")
            if not (torch := self._other_torch_for(f"{name}=={newest}")):
                continue
            needs = f"{name} {newest} needs torch {torch}, and {cell.name} has torch {cell.torch}"
            if newest.major == Version(version).major and newest.minor - Version(version).minor < FAR_RELEASES:
                progress.note_once(f"{needs}, so it gets {name} {version}")
                continue
            error = OtherTorchError(f"{needs}.\nThe newest that accepts this torch is {name}=={version}.", "")
            error.version = torch
            raise error

    def _other_torch_for(self, pin: str) -> str | None:
        """None if something else than the cell's torch has held it back."""
        indexes = indexes_for(self.locker.mirrors, self._with_links(self.request).sources, None)
        for limits in ([f"torch=={self.locks.cell.torch}"], []):
            with suppress(ClientError):
                found = resolve_alone([pin], limits, self.locks.target, indexes, self.locker.store)[0]
                return None if limits else found.get("torch")
        return None

    def _with_links(self, request: WheelRequest) -> WheelRequest:
        links = (*self.source_wheels.folders.urls(), *request.sources.find_links)
        return replace(request, sources=replace(request.sources, find_links=tuple(dict.fromkeys(links))))

    def _resolve_with_cell(
        self, request: WheelRequest, chosen: Sequence[Wheel], keep: Sequence[Wheel]
    ) -> Sequence[Wheel]:
        """One of the cell's pins has changed, so resolve its other libraries again, changing as few as possible."""
        locks, taken = self.locks, {wheel.name for wheel in chosen}
        whole = wheels_request(self.project, locks.cell, locks.flavor, locks.target).requirements
        named = {canonicalize_name(Requirement(text).name) for text in request.requirements}
        own, optional = (
            request.requirements,
            {text for each in self.project.matrix.flavors.values() for text in each.requirements},
        )
        request = replace(request, requirements=(*own, *whole))
        preferred = [*(wheel for wheel in (*keep, *locks.flavor_wheels.entries) if wheel.name not in taken), *chosen]
        held = (*request.constraints, *(wheel.pin for wheel in chosen if wheel.name in named))
        # Left to itself, the resolver would rather take a library back by years than move a second one by a month.
        majors = {each.name: Version(each.version).major for each in locks.flavor_wheels.entries}
        majors = {name: major for name, major in majors.items() if name not in taken}
        floors = [f"{name}>={major}" for name, major in majors.items() if 0 < major < 100]
        # A release from before a library capped its dependencies fits any pin, and then breaks those that import it.
        lowest = [f"{name}>={max(major - _FAR_MAJORS, 0.5)}" for name, major in majors.items() if 0 < major < 10]
        for constraints in ((*held, *floors), (*held, *lowest), (*request.constraints, *lowest)):
            with suppress(UnsatisfiableError):
                return self._resolve(replace(request, constraints=constraints), preferred, builds=False)
        # The user's pins matter more than a library that the image offers.
        needed, fitting = replace(request, requirements=own, constraints=(*held, *lowest)), chosen
        batches = [sorted(set(whole) - set(own), key=lambda text: (text in optional, text))]
        while batches:
            more = replace(needed, requirements=(*needed.requirements, *(batch := batches.pop())))
            try:
                needed, fitting = more, self._resolve(more, preferred, builds=False)
            except UnsatisfiableError:
                batches += [batch[len(batch) // 2 :], batch[: len(batch) // 2]] if len(batch) > 1 else []
        if lost := sorted(set(whole) - set(needed.requirements)):
            progress.note_once(
                f"warning: the image leaves out {', '.join(lost)}, since no recent version fits your pins."
            )
        return fitting

    def _resolve(self, request: WheelRequest, preferred: Sequence[Wheel], *, builds: bool = True) -> Sequence[Wheel]:
        def attempt(only_binary: Iterable[str]) -> Sequence[Wheel]:
            now = self.locker.with_upgrade_limits(self._with_links(request))
            # Of one version, later ones win: the index's wheel, one built here, the cell's, and one given by URL.
            pins = {wheel.pin for wheel in preferred}
            names = {wheel.name for wheel in self.built}
            cell_wheels = [wheel for wheel in self.locks.flavor_wheels.entries if wheel.pin in pins]
            files = [
                *(wheel for wheel in preferred if wheel.name not in names),
                *self.built,
                *cell_wheels,
                *self._direct,
            ]
            how = (self.locker.mirrors, self.locker.store, self.locker.resolver, tuple(only_binary), self._held)
            return resolve_wheels(now, files, *how).entries

        pinned = {line.name for line in self.file.lines if is_pinned(line.requirement)}
        takes_source = builds and not self.file.prefer_binary and ALL_PACKAGES not in self.file.only_binary
        early: list[Future[Sequence[Wheel]]] = []
        # Wheels first: on a conflict, the resolver would backtrack through every old source distribution.
        try:
            with ThreadPoolExecutor() as pool:
                # A new package is sure to need the other two resolutions, and each mostly waits for the index.
                if {line.name for line in self.file.lines} - pinned - {wheel.name for wheel in preferred}:
                    pool.submit(lambda: self._alone)
                    if takes_source and self.locker.resolver == "uv":
                        early.append(pool.submit(attempt, self.file.only_binary))
                entries = attempt([ALL_PACKAGES])
            self._require_no_far_fallback(wheel.pin for wheel in entries)
            is_settled = {each.pin for each in entries if each.name not in pinned} <= {each.pin for each in preferred}
            if is_settled or not takes_source:
                return entries
        except UnsatisfiableError as error:
            if not builds or not re.search(_NO_WHEEL_OUTPUT, error.output):
                raise
        counts = Counter[str]()
        while True:
            try:
                entries = early.pop().result() if early else attempt(self.file.only_binary)
                self._require_no_far_fallback(wheel.pin for wheel in entries)
                return entries
            except SourceOnlyError as error:
                pins = error.pins
            self._require_no_far_fallback(pins)
            for pin in pins:
                counts[name := pin.partition("==")[0]] += 1
                if counts[name] > _MAX_SOURCE_BUILDS:
                    raise InputError(
                        f"{_MAX_SOURCE_BUILDS} builds of {name} from source gave no version that fits.",
                        f"pin the version that you want, or add the line `--only-binary {name}`.",
                    )
                self._build(source_of_pin(self.file, pin))

    def _build(self, source: Source) -> Wheel:
        if not (path := self.source_wheels.get_or_build(source)):
            raise SourceOnlyError([source.name])
        self.built.append(wheel := Wheel.named(path.name, path.stat().st_size, self.locker.store.add_copy(path)))
        return wheel

    def _match_the_file(self, wheel: Wheel) -> Wheel:
        """Rebuild a locally built wheel whose settings changed. Check any other against the file's hashes."""
        source = source_of_pin(self.file, f"{wheel.name}=={wheel.version.partition('+')[0]}")
        if (self.source_wheels.folders.cell / wheel.filename).exists():
            return self._build(source)
        if (self.source_wheels.folders.shared / wheel.filename).exists():
            is_plain = not (source.config_settings or source.hashes or self.source_wheels.had_settings(wheel.filename))
            return wheel if is_plain else self._build(source)
        if source.hashes and wheel.sha256 not in source.hashes:
            raise InputError(
                f"{source.location} does not list the hash of {wheel.filename}, which the image needs.",
                "generate the file's hashes again for Linux, or remove them: the lock has its own.",
            )
        return wheel
