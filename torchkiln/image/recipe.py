"""An image as a chain of steps. Each layer is prepared in a stage of its own, and then stacked."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import zip_longest
from typing import Any

from torchkiln.clients.pypi import ExtraSources
from torchkiln.customize.repository import certificates
from torchkiln.files import sha256_json, source_files
from torchkiln.image.sbom import SBOM_PATH, write_sbom
from torchkiln.image.step import (
    EPOCH,
    ContextFile,
    Step,
    ca_bundle,
    micromamba_binary,
    runtime_wheel,
    seed_tar,
    uv_binary,
)
from torchkiln.lock.requests import ImageLocks
from torchkiln.lockfile import CondaPackage, Deb, Entry, Wheel
from torchkiln.matrix.model import BASE_FLAVOR, Cell, Matrix
from torchkiln.matrix.project import Project
from torchkiln.render import CA_BUNDLE, CODE_FOLDER, dockerfiles, image_mirrors

MANIFEST_PATH = "/etc/torchkiln/image.json"
_LIBRARIES = "libraries"
_Context = dict[str, ContextFile]


def group_wheels(wheels: Iterable[Wheel], patterns: Mapping[str, Iterable[str]]) -> dict[str, list[Wheel]]:
    """Each wheel in the first layer that names it, and the rest in `libraries`. Empty layers are left out."""
    groups: dict[str, list[Wheel]] = {name: [] for name in (*patterns, _LIBRARIES)}
    for wheel in wheels:
        named = (group for group in patterns if any(fnmatchcase(wheel.name, pattern) for pattern in patterns[group]))
        groups[next(named, _LIBRARIES)].append(wheel)
    return {name: members for name, members in groups.items() if members}


def image_manifest(matrix: Matrix, locks: ImageLocks, *, off_lock: bool) -> dict[str, Any]:
    """What the builder tells the runtime."""

    def describe(cell: Cell) -> dict[str, Any]:
        return {
            "image": matrix.tag(cell, locks.flavor),
            "torch": cell.torch,
            "cuda": cell.cuda,
            "architectures": cell.architectures_on(locks.platform),
            "min_driver": cell.min_driver,
        }

    cells = [cell for cell in matrix.newest_first() if locks.platform in cell.platforms]
    return {
        "format": 1,
        "cell": locks.cell.name,
        "flavor": locks.flavor,
        "platform": locks.platform,
        "python": locks.cell.python,
        **describe(locks.cell),
        "lock_digest": locks.digest,
        "off_lock": off_lock,
        "cells": [{"name": cell.name, **describe(cell)} for cell in cells],
        "mirrors": {name: profile.model_dump() for name, profile in image_mirrors(matrix).items()},
    }


@dataclass(frozen=True)
class Recipe:
    project: Project
    locks: ImageLocks
    requirements: Sequence[Wheel] = ()
    """The user's wheels, in addition to the cell's."""
    programs: Sequence[CondaPackage] = ()
    """What the user's environment.yml takes from conda-forge."""
    named_programs: Sequence[str] = ()
    """Those of them whose commands go on PATH."""
    provided: Sequence[str] = ()
    """Packages that are left out, since another wheel installs their files."""
    required_imports: Sequence[str] = ()
    """The packages that the requirements file names, for the import check."""
    optional_imports: Sequence[str] = ()
    """The matrix's own packages, which are also import-checked if that file changed one of the cell's pins."""
    code: Mapping[str, bytes] = field(default_factory=dict)
    sources: ExtraSources = field(default_factory=ExtraSources)
    tag_suffix: str = ""
    """The tag suffix of an image built with --requirements, which tells it from the matrix's own image."""
    off_lock: bool = False

    @property
    def tag(self) -> str:
        return self.project.matrix.tag(self.locks.cell, self.locks.flavor) + self.tag_suffix

    @property
    def wheels(self) -> list[Wheel]:
        return [*self.locks.flavor_wheels.entries, *self.requirements]

    @cached_property
    def cell_step(self) -> Step:
        """The cell's layers, without the user's requirements and code."""
        image = below_libraries = self._python
        groups = group_wheels(self.locks.wheels.entries, self.project.matrix.layers)
        for name, above in zip_longest(groups, list(groups)[1:]):
            image = self._add_wheels(name, image, groups[name], keep=above in (None, _LIBRARIES))
            if name != _LIBRARIES or any(wheel.filename.startswith("nvidia_") for wheel in groups[name]):
                below_libraries = image
        if self.locks.nvcc:
            files = self._scripts("install_nvcc.py", "finishing.py") | self._conda(self.locks.nvcc.entries)
            image = self._add_layer("nvcc", "nvcc", files, image, stage_on=below_libraries)
        return image if self.locks.flavor == BASE_FLAVOR else self._flavor(image)

    @cached_property
    def requirements_step(self) -> Step:
        image = self.cell_step
        if self.programs:
            files = self._scripts("install_programs.py", "finishing.py") | self._conda(self.programs)
            files["context/named.txt"] = "\n".join(self.named_programs).encode()
            image = self._add_layer("programs", "programs", files, image)
        return self._add_wheels("requirements", image, self.requirements) if self.requirements else image

    @cached_property
    def final_step(self) -> Step:
        """The step that gives the finished image."""
        image = self.requirements_step
        if self.code:
            files: _Context = {f"{CODE_FOLDER}/{path}": data for path, data in self.code.items()}
            image = self._add_layer("code", "wheels", self._context("code", {}, files, editable=True), image)
        return self._finish(image)

    @cached_property
    def _dockerfiles(self) -> dict[str, str]:
        return dockerfiles(self.project, self.locks.cell)

    def _scripts(self, *names: str) -> _Context:
        scripts = {f"context/{name}": (self.project.templates / "scripts" / name).read_bytes() for name in names}
        return {**scripts, "context/epoch": str(EPOCH).encode()}

    @property
    def _finishing(self) -> list[str]:
        return ["finishing.py"] if self.locks.cell.has_stable_bytecode else ["finishing.py", "settle_bytecode.py"]

    def _debs(self, debs: Iterable[Deb]) -> _Context:
        files = self._scripts("install-debs.sh")
        return files | {f"context/debs/{deb.filename}": deb for deb in debs}

    @cached_property
    def _system(self) -> Step:
        lock, base = self.locks.system, self.project.matrix.image.base
        identity, files = lock.metadata.get("base", ""), self._debs(lock.entries)
        if base:
            stage = Step("system-stage", self._dockerfiles["debs"], files, {"PARENT": base}, base_digest=identity)
        else:
            seed_list = "".join(sorted(f"/context/debs/{deb.filename}\n" for deb in lock.entries if deb.seed))
            files |= {"seed.tar": seed_tar(lock.entries), "context/seed.txt": seed_list.encode()}
            stage = Step("system-stage", self._dockerfiles["bootstrap"], files)
        return Step("system", self._dockerfiles["base"], images={"STAGE": stage}, keep=True)

    @cached_property
    def _python(self) -> Step:
        files = self._scripts("install-python.sh", "finish_python.py", *self._finishing)
        files |= self._conda(self.locks.python.entries)
        return self._add_layer("python", "python", files, self._system, stage_on=self._system)

    def _conda(self, packages: Iterable[CondaPackage]) -> _Context:
        files: _Context = {f"context/packages/{package.filename}": package for package in packages}
        return files | {"context/micromamba": micromamba_binary(self.locks.micromamba.entries)}

    def _context(self, name: str, wheels: _Context, files: _Context, editable: bool = False, **more: Any) -> _Context:
        """People edit `editable` code in a container, so Python must check its bytecode against the source."""
        slim = [rule.model_dump() for rule in self.project.matrix.slim]
        settings = {"name": name, "editable": editable, "slim": slim, **more}
        return self._scripts("install_layer.py", "slimming.py", *self._finishing) | {
            "context/uv": uv_binary(self.locks.uv.entries),
            "context/layer.json": json.dumps(settings, sort_keys=True).encode(),
            **{f"context/wheels/{filename}": wheel for filename, wheel in wheels.items()},
            **{f"context/files{path}": file for path, file in files.items()},
        }

    def _add_layer(
        self, name: str, dockerfile: str, files: _Context, parent: Step, stage_on: Step | None = None, keep: bool = True
    ) -> Step:
        """The stage runs on the Python image by default, so that a change to a layer between does not rerun it."""
        stage = Step(f"{name}-stage", self._dockerfiles[dockerfile], files, {"PARENT": stage_on or self._python})
        return Step(name, self._dockerfiles["stack"], images={"PARENT": parent, "STAGE": stage}, keep=keep)

    def _add_wheels(
        self, name: str, parent: Step, wheels: Iterable[Wheel], files: _Context | None = None, keep: bool = True
    ) -> Step:
        context = self._context(name, {wheel.filename: wheel for wheel in wheels}, files or {})
        return self._add_layer(name, "wheels", context, parent, keep=keep)

    def _flavor(self, image: Step) -> Step:
        """On top of the runtime flavor's layers, so that both share everything heavy."""
        locks, name = self.locks, self.locks.flavor
        if debs := locks.flavor_system.difference(locks.system):
            image = self._add_layer(f"{name}-system", "debs", self._debs(debs), image, self._system, keep=False)
        files: _Context = {}
        if self.project.matrix.flavor(name).mamba:
            files["/opt/conda/bin/mamba"] = micromamba_binary(locks.micromamba.entries)
        return self._add_wheels(name, image, locks.flavor_wheels.difference(locks.wheels), files)

    def _settings_files(self) -> _Context:
        """Small and often changed, so they go into the last layer."""
        locks, matrix = self.locks, self.project.matrix
        files: _Context = {}
        for folder in (self.project.templates / "files" / name for name in (BASE_FLAVOR, locks.flavor)):
            files |= {f"/{name}": data for name, data in source_files(folder).items()}
        # `docker exec` bypasses the entry point, which would otherwise apply the mirror profile.
        if matrix.image.mirror and (index := image_mirrors(matrix)[matrix.image.mirror].pip):
            files["/etc/pip.conf"] = f"[global]\nindex-url = {index}\n".encode()
        if matrix.image.ca_certificates:
            files[CA_BUNDLE] = ca_bundle(locks.python.entries, certificates(self.project))
        return files | {SBOM_PATH: self.sbom}

    @property
    def contents(self) -> list[Entry]:
        locks = self.locks
        contents = [*locks.flavor_system.entries, *locks.python.entries, *self.wheels, *self.programs]
        contents += locks.micromamba.entries if self.project.matrix.flavor(locks.flavor).mamba else ()
        return contents + list(locks.nvcc.entries if locks.nvcc else ())

    @property
    def sbom(self) -> bytes:
        locks = self.locks
        return write_sbom(self.project.matrix.tag(locks.cell, locks.flavor), self.contents, locks.system)

    @property
    def manifest(self) -> dict[str, Any]:
        described = image_manifest(self.project.matrix, self.locks, off_lock=self.off_lock)
        if own := sorted(entry.sha256 for entry in (*self.requirements, *self.programs)):
            described["lock_digest"] = sha256_json([described["lock_digest"], own])
        return described

    def _finish(self, image: Step) -> Step:
        wheels: _Context = dict([runtime_wheel(self.project.runtime)]) if self.locks.cell.has_runtime else {}
        files = self._context("runtime", wheels, self._settings_files(), editable=True, manifest=self.manifest)
        stage = Step("runtime-stage", self._dockerfiles["wheels"], files, {"PARENT": image})
        return Step("runtime", self._dockerfiles[f"image-{self.locks.flavor}"], {}, {"PARENT": image, "STAGE": stage})
