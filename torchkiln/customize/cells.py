"""Chooses the cell for a project's requirements, and derives a new cell from torch's own wheels."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchkiln import progress
from torchkiln.clients.process import ClientError, try_mirrors
from torchkiln.clients.pypi import (
    ExtraSources,
    Indexes,
    Target,
    compatible_files,
    indexes_for,
    list_wheels,
    session_for,
)
from torchkiln.clients.store import Store
from torchkiln.clients.wheel_files import open_wheel
from torchkiln.customize import local_projects
from torchkiln.customize.conda_packages import with_conda_mapped
from torchkiln.customize.requirements import Requirements, sources_of
from torchkiln.customize.requirements_file import RequirementLine, RequirementsFile, local_folder
from torchkiln.customize.solving import (
    applies,
    find_conflicts,
    for_image,
    resolve_alone,
    source_of,
    without_cuda_suffix,
)
from torchkiln.customize.source_wheels import SourceTree, build_on_host
from torchkiln.errors import BuilderError, InputError, MachineError
from torchkiln.matrix.gpus import detect_gpus, pick_cell
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.model import BASE_FLAVOR, OLDEST_RUNTIME_PYTHON, Cell, Matrix, Platform
from torchkiln.matrix.project import host_platform

PYTHONS = ("3.12", "3.11", "3.10", "3.13", "3.14", "3.9", "3.8")
"""In the order of preference. The last two cannot have the runtime."""
_GLIBC = "2.36"
_MIN_DRIVER = {10: "440.33", 11: "450.80.02", 12: "525.60.13", 13: "580"}
"""By CUDA's major version, from NVIDIA's release notes."""
_CONSTRAINTS = (("2.2", "transformers<4.47"), ("2.3", "numpy<2"), ("2.5", "transformers<5"))
"""Below each torch. These packages install beside it, and then do not work with it."""
_TORCH = ("torch", "torchvision", "torchaudio")
_NO_SOLUTION = "No solution found"


@dataclass(frozen=True)
class CellMaker:
    shipped: Matrix
    mirrors: Mirrors
    store: Store

    def named(
        self, name: str, python: str | None = None, platforms: Sequence[Platform] = ("x86_64", "aarch64")
    ) -> Cell:
        """From `2.9.1`, `2.9` or `2.9.1-cuda12.8`: one of the shipped cells, or else a new one."""
        if not (found := re.fullmatch(r"(\d+\.\d+(?:\.\d+)?)(?:-cuda(\d+\.\d)|\+cu(\d+)(\d))?", name.strip())):
            raise InputError(f"{name!r} names no cell.", "give a version of torch, such as 2.9.1 or 2.9.1-cuda12.8.")
        torch, cuda = found[1], found[2] or (found[3] and f"{found[3]}.{found[4]}")
        for cell in sorted(self.shipped.newest_first(), key=lambda cell: cell.index != "pypi"):
            if f"{cell.torch}.".startswith(f"{torch}.") and cuda in (None, cell.cuda):
                return cell.model_copy(update={"python": python or cell.python})
        pin = f"torch=={torch}" + (".*" if torch.count(".") == 1 else "")
        failure = ClientError("")
        for each in [python] if python else PYTHONS:
            try:
                pins = self._resolve([pin, "torchvision"], (), each, ExtraSources())[0]
                return self.derive(pins["torch"], pins["torchvision"], each, cuda, platforms)
            except ClientError as error:
                if _NO_SOLUTION not in (failure := error).output:
                    cause = f"cannot read the wheels of torch {name}:\n{failure.tail()}"
                    raise BuilderError(cause, "check the network, or use --mirror.") from None
        raise InputError(
            f"there is no torch {torch} with a torchvision for Python {python or '3.8 or later'}:\n{failure.tail()}",
            "check the version, and --python.",
        )

    def derive(
        self, torch: str, torchvision: str, python: str, cuda: str | None, platforms: Sequence[Platform]
    ) -> Cell:
        """PyPI's build, unless `cuda` asks for another."""
        older = [cell for cell in self.shipped.newest_first() if Version(cell.torch) <= Version(torch)]
        like = older[0] if older else self.shipped.newest_first()[-1]
        without = like.without
        if Version(python) < OLDEST_RUNTIME_PYTHON:
            names = (Requirement(text).name for text in self.shipped.flavor(BASE_FLAVOR).requirements)
            without = tuple(name for name in names if name != "pip")
        constraints = {
            Requirement(text).name: text for below, text in _CONSTRAINTS[::-1] if Version(torch) < Version(below)
        }
        values = {"torch": torch, "torchvision": torchvision, "python": python, "without": without}
        cell = like.model_copy(update=values | {"index": "pypi", "constraints": tuple(sorted(constraints.values()))})
        built_for, architectures = self._read_build(cell, "x86_64")
        if cuda not in (None, built_for):
            cell = cell.model_copy(update={"index": "pytorch", "cuda": cuda})
            built_for, architectures = self._read_build(cell, "x86_64")
        if not built_for or not architectures or Version(built_for).major not in _MIN_DRIVER:
            cause = (
                f"the wheel of torch {torch} is for CUDA {built_for}, which this version of torchkiln does not know."
            )
            raise InputError(cause, "write the cell in images/matrix.toml by hand, or upgrade torchkiln.")
        on_arm: tuple[str, ...] = ()
        with suppress(ClientError):  # most have no such wheel
            arm_cuda, found = self._read_build(cell, "aarch64") if "aarch64" in platforms else (None, ())
            on_arm = found if arm_cuda == built_for else ()
        driver = _MIN_DRIVER[Version(built_for).major]
        derived = {
            "cuda": built_for,
            "min_driver": driver,
            "architectures": architectures,
            "architectures_aarch64": on_arm,
        }
        return Cell.model_validate(cell.model_dump() | derived)

    def _read_build(self, cell: Cell, platform: Platform) -> tuple[str | None, tuple[str, ...]]:
        """The wheel's CUDA version, and the compute capabilities that it has code for."""
        target = Target(cell.python, platform, _GLIBC)

        def attempt(indexes: Indexes) -> tuple[str | None, tuple[str, ...]]:
            with self.store.scratch() as folder, session_for(indexes) as session:
                (package,) = list_wheels([f"torch=={cell.torch_pins['torch']}"], target, indexes, folder)
                if not (files := compatible_files(package, target)):
                    raise ClientError(f"torch {cell.torch} has no wheel for Python {cell.python} on {platform}")
                with open_wheel(files[max(files)], session) as wheel:
                    if not (cuda := re.search(r"(?m)^cuda\b.*= '(\d+\.\d+)", wheel.read("torch/version.py").decode())):
                        return None, ()
                    flags = wheel.read("torch/include/ATen/cuda/CUDAConfig.h").decode()
            found = {f"{major}.{minor}" for major, minor in re.findall(r"code=sm_(\d+)(\d)", flags)}
            return cuda[1], tuple(sorted(found, key=Version))

        return try_mirrors(indexes_for(self.mirrors, ExtraSources(), cell), attempt)

    def for_requirements(self, custom: Requirements) -> Cell:
        """The default cell if the requirements take its torch as they take any other; else the one with their own."""
        sources = sources_of(custom.file, custom.project.matrix.image)
        file, _ = with_conda_mapped(custom.file, custom.path, host_platform(), self.mirrors, self.store)
        file = replace(file, lines=[*file.lines, *self._of_local_projects(file, sources)])
        try:
            with progress.task(f"choose the cell for {custom.path.name}", quiet=True):
                return self._choose(file, sources)
        except ClientError as failure:
            if _NO_SOLUTION in failure.output:
                fix = f"loosen or remove that in {custom.path}; or choose the cell yourself with --cell."
                raise InputError(
                    f"{custom.path} cannot be installed with any torch:\n{failure.tail(12)}", fix
                ) from None
            lines = for_image(file, PYTHONS[0], host_platform()).lines
            cell = next((each for each in self._preferred() if not find_conflicts(lines, each, each.torch_pins)), None)
            if not cell:
                cause = f"cannot look up the torch that {custom.path} needs:\n{failure.tail()}"
                raise BuilderError(cause, "check the network, or use --mirror.") from None
            progress.warn(f"the index cannot be reached, so {cell.name} is chosen by the file's own lines alone.")
            return cell

    def _choose(self, file: RequirementsFile, sources: ExtraSources) -> Cell:
        python, pins = self._best_python(file, sources)
        lines = for_image(file, python, host_platform()).lines
        held = [f"{line.name}=={pins[line.name]}" for line in lines if line.name in pins and line.name not in _TORCH]
        suffix = (re.search(r"\+cu(\d+)(\d)", str(line.requirement)) for line in lines if line.name == "torch")
        cuda = next((f"{found[1]}.{found[2]}" for found in suffix if found), None)

        def fits(cell: Cell) -> bool:
            """With the same versions of all that the file names, so that none falls back to an old release."""
            if cuda not in (None, cell.cuda) or (cell.index == "pytorch" and not cuda):
                return False
            plain = cell.model_copy(update={"index": "pypi"})
            if find_conflicts(lines, plain, plain.torch_pins):
                return False
            if cell.torch == pins["torch"] and cell.torchvision == pins["torchvision"] and not cell.constraints:
                return True
            with suppress(ClientError):
                torch = [f"{name}=={version}" for name, version in plain.torch_pins.items()]
                self._resolve_file(
                    file, python, sources, [*cell.constraints, *torch, *([] if cell.constraints else held)]
                )
                return cell.torch == pins["torch"] or not cell.constraints
            return False

        if Version(python) >= OLDEST_RUNTIME_PYTHON and (cell := next(filter(fits, self._preferred()), None)):
            # Another Python needs new locks, which like a new cell's are for this machine's platform.
            is_for_both = python == cell.python or host_platform() == "aarch64"
            return cell.model_copy(update={"python": python} | ({} if is_for_both else {"architectures_aarch64": ()}))
        arguments, platforms = (pins["torch"], pins["torchvision"], python), (host_platform(),)
        try:
            cell = self.derive(*arguments, cuda, platforms)
        except ClientError:
            if not cuda:
                raise
            cell = self.derive(*arguments, None, platforms)
            progress.warn(
                f"PyTorch's own index gives no build for CUDA {cuda}, so PyPI's for CUDA {cell.cuda} is used."
            )
        # A constraint is a default, which the project's own pin overrules.
        kept = [text for text in cell.constraints if self._allows(file, python, sources, text)]
        return cell.model_copy(update={"constraints": tuple(kept)})

    def _allows(self, file: RequirementsFile, python: str, sources: ExtraSources, constraint: str) -> bool:
        with suppress(ClientError):
            return bool(self._resolve_file(file, python, sources, [constraint]))
        return False

    def _preferred(self) -> list[Cell]:
        """The default first, unless this machine's GPU needs another."""
        first = self.shipped.cell()
        with suppress(MachineError):
            if (found := detect_gpus())[0]:
                first = pick_cell(self.shipped, *found, host_platform())[0]
        cells = [cell for cell in self.shipped.newest_first() if host_platform() in cell.platforms]
        return sorted(cells, key=lambda cell: (cell != first, Version(cell.torch) > Version(first.torch)))

    def _best_python(self, file: RequirementsFile, sources: ExtraSources) -> tuple[str, dict[str, str]]:
        """The one for which the fewest packages have to be built from source."""
        allowed = [each for each in PYTHONS if any(f"{each}.{patch}" in SpecifierSet(file.python) for patch in (0, 99))]
        if not any(Version(each) >= OLDEST_RUNTIME_PYTHON for each in allowed):
            allowed = [str(OLDEST_RUNTIME_PYTHON), *allowed] if allowed else [str(OLDEST_RUNTIME_PYTHON), *PYTHONS[-2:]]

        def outcome(python: str) -> tuple[dict[str, str], list[str]] | ClientError:
            try:
                return self._resolve_file(file, python, sources)
            except ClientError as failure:
                if _NO_SOLUTION not in failure.output:
                    raise
                return failure

        outcomes = {allowed[0]: (first := outcome(allowed[0]))}
        if isinstance(first, ClientError) or first[1]:
            with ThreadPoolExecutor() as pool:
                outcomes |= zip(allowed[1:], pool.map(outcome, allowed[1:]), strict=True)
        solved = {python: found for python, found in outcomes.items() if not isinstance(found, ClientError)}
        if not solved:
            assert isinstance(first, ClientError)
            raise first
        python = min(solved, key=lambda python: len(solved[python][1]))
        return python, solved[python][0]

    def _resolve_file(
        self, file: RequirementsFile, python: str, sources: ExtraSources, more: Sequence[str] = ()
    ) -> tuple[dict[str, str], list[str]]:
        file = for_image(file, python, host_platform())
        wanted, limits = (
            [str(without_cuda_suffix(line.requirement, None)) for line in each]
            for each in (file.lines, file.constraints)
        )
        return self._resolve([*wanted, "torch", "torchvision"], [*limits, *more], python, sources)

    def _resolve(
        self, wanted: Sequence[str], limits: Sequence[str], python: str, sources: ExtraSources
    ) -> tuple[dict[str, str], list[str]]:
        # Early releases of torchvision take any torch.
        limits = [*limits, "torchvision>=0.8"]
        indexes = indexes_for(self.mirrors, sources, None)
        return resolve_alone(wanted, limits, Target(python, host_platform(), _GLIBC), indexes, self.store)

    def _of_local_projects(self, file: RequirementsFile, sources: ExtraSources) -> list[RequirementLine]:
        """Their requirements, where a build can tell them with no torch."""
        lines, own = [], set[str]()
        for each in file.direct:
            if not (folder := local_folder(each.address)) or local_projects.is_compiled(folder):
                continue
            with suppress(ClientError), self.store.scratch() as scratch:
                if not (metadata := local_projects.static_metadata(folder)):
                    tree = SourceTree(
                        source_of(each), root := local_projects.copy_project(folder, scratch / "source"), root
                    )
                    built = build_on_host(tree, (), indexes_for(self.mirrors, sources, None), scratch)
                    metadata = local_projects.built_metadata(built)
                found = parse_email(metadata["METADATA"])[0]
                own.add(canonicalize_name(found["name"]))
                for requirement in map(Requirement, found.get("requires_dist", ())):
                    if any(
                        applies(requirement.marker, PYTHONS[0], host_platform(), extra)
                        for extra in ("", *re.findall(r"[\w.-]+", each.extras))
                    ):
                        requirement.marker = None if "extra" in str(requirement.marker) else requirement.marker
                        lines.append(RequirementLine(each.location, requirement))
        by_url = {canonicalize_name(each.name) for each in file.direct}
        return [line for line in lines if line.name not in own | by_url]
