"""Building a wheel from source in a container of the cell, against its torch and with no network."""

import json
import tarfile
import threading
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.clients.process import ClientFailure
from torchkiln.customize import conflicts
from torchkiln.customize.requirements import Requirements
from torchkiln.customize.source_wheels import Unpacked
from torchkiln.errors import BuilderError, InputError
from torchkiln.image import context, derived
from torchkiln.image.recipe import Recipe
from torchkiln.image.stage import run_stage
from torchkiln.lock.entries import Wheel
from torchkiln.lock.image_locks import ImageLocks, collect, with_nvcc
from torchkiln.lock.locker import Locker
from torchkiln.lock.wheels import resolve_wheels
from torchkiln.matrix.model import BASE_FLAVOR, OLDEST_NVCC
from torchkiln.render.dockerfiles import CUDA_HOME

if TYPE_CHECKING:
    from torchkiln.image.builder import Builder

_LEGACY = {"requires": ["setuptools", "wheel"], "build-backend": "setuptools.build_meta:__legacy__"}
# These packages download a prebuilt wheel unless forced to build.
_WOULD_DOWNLOAD = ("FLASH_ATTENTION", "CAUSAL_CONV1D", "MAMBA")


@dataclass(frozen=True)
class WheelBuilder:
    builder: "Builder"

    def build(self, own: Requirements, locks: ImageLocks, unpacked: Unpacked, scratch: Path) -> Path:
        recipe, source = self._recipe(own, locks, unpacked), unpacked.source
        backend = _LEGACY | _build_system(unpacked.project)
        with tarfile.open(scratch / "source.tar", "w") as archive:
            archive.add(unpacked.root, "source")
        task = {
            "folder": str("source" / unpacked.project.relative_to(unpacked.root)),
            "backend": backend["build-backend"],
            "backend_path": backend.get("backend-path", []),
            "config_settings": source.config_settings,
            "env": self._environment(recipe.locks),
        }
        files: dict[str, bytes | Path] = {
            "context/source.tar": scratch / "source.tar",
            "context/build_wheel.py": recipe.project.templates / "scripts/build_wheel.py",
            "context/uv": scratch / "uv",
        }
        # The lock is released before compiling, which may take hours.
        with self.builder.one_at_a_time():
            image, requires = self.builder.build_cell(recipe), list(backend["requires"])
            self.builder.fetcher(recipe).fetch(locks.uv.entries)
            derived.uv(locks.uv.entries).write(self.builder.store, scratch / "uv")
        # A backend says what else it needs only once it runs.
        for is_first in (True, False):
            wheels = self._tools(own, recipe, requires)
            files["context/task.json"] = json.dumps(task | {"ask": is_first}).encode()
            tools = {f"context/wheels/{each.filename}": context.verified(self.builder.store, each) for each in wheels}
            made = self._run(image, files | tools, unpacked, scratch)
            if is_first:
                requires += json.loads(made.read_text())
        return made

    def _recipe(self, own: Requirements, locks: ImageLocks, unpacked: Unpacked) -> Recipe:
        project, cell, builder = self.builder.project, locks.cell, self.builder
        obtain = Locker(builder.mirrors, builder.store).fill_in
        # Many setup.py files call git.
        flavor = next((name for name, each in project.matrix.flavors.items() if "git" in each.apt), BASE_FLAVOR)
        locks = collect(project, cell, flavor, locks.platform, obtain)
        if cell.can_have_nvcc and (".cu" in unpacked.suffixes or project.matrix.asks_for_nvcc(flavor)):
            locks = with_nvcc(project, locks, obtain)
        return Recipe(project, locks, sources=own.sources(locks))

    def _environment(self, locks: ImageLocks) -> dict[str, str]:
        env = {f"{name}_FORCE_BUILD": "TRUE" for name in _WOULD_DOWNLOAD}
        if locks.nvcc:
            # With no GPU to detect, a setup.py needs the architectures given explicitly.
            architectures = ";".join(locks.cell.architectures_on(locks.platform)) + "+PTX"
            env |= {"CUDA_HOME": CUDA_HOME, "FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": architectures}
        return env | self.builder.project.matrix.image.build_env

    def _tools(self, own: Requirements, recipe: Recipe, requires: Sequence[str]) -> Sequence[Wheel]:
        """What the build needs beyond the cell. The user's pins hold here too, and torch is always the cell's."""
        locks, builder = recipe.locks, self.builder
        fixed = conflicts.fixed(locks.flavor_wheels.entries)
        names = {wheel.name for wheel in fixed}
        wanted = [text for text in requires if canonicalize_name(Requirement(text).name) not in names]
        pins = [f"{line.name}{line.requirement.specifier}" for line in own.file.lines if not line.requirement.marker]
        limits = [*conflicts.limits(own.file, locks.cell), *(pin for pin in pins if Requirement(pin).name not in names)]
        request = replace(
            own.request(locks), requirements=tuple(wanted), constraints=(*limits, *(wheel.pin for wheel in fixed))
        )
        try:
            lock = resolve_wheels(request, locks.flavor_wheels.entries, builder.mirrors, builder.store)
        except InputError as error:
            raise ClientFailure(f"its build requirements cannot be resolved: {error.cause}") from None
        builder.fetcher(recipe).fetch(wheels := lock.beyond(locks.flavor_wheels))
        return wheels

    def _run(self, image: str, files: dict[str, bytes | Path], unpacked: Unpacked, scratch: Path) -> Path:
        """Run the build script, and return the one file that it writes."""
        command, source = ["python", "/context/build_wheel.py"], unpacked.source
        try:
            run_stage(f"building {source.name}", image, command, [], files, scratch / "out.tar", threading.Event())
        except BuilderError as error:
            if error.exit_status != 1:
                raise
            raise InputError(
                f"{source.where}: {error.cause}",
                "pin a version that supports this torch, set what its build needs in image.build_env, or use a "
                f"prebuilt wheel. The build has no network, and has nvcc only for CUDA {OLDEST_NVCC} and later.",
            ) from None
        with tarfile.open(scratch / "out.tar") as archive:
            (member,) = archive.getmembers()
            file = archive.extractfile(member)
            assert file
            (made := scratch / Path(member.name).name).write_bytes(file.read())
        return made


def _build_system(folder: Path) -> dict[str, Any]:
    if not (file := folder / "pyproject.toml").is_file():
        return {}
    try:
        return dict(tomllib.loads(file.read_text("utf-8")).get("build-system", {}))
    except ValueError as error:
        raise ClientFailure(f"its pyproject.toml cannot be read: {error}") from None
