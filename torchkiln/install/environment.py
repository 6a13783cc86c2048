"""What an install is made of: the recipe's Python and wheels, a kernel for Jupyter, and a few files."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchkiln import digests
from torchkiln.image import derived
from torchkiln.image.disk import UNPACKED
from torchkiln.image.layers import group_wheels
from torchkiln.image.manifest import PATH, manifest
from torchkiln.image.recipe import Recipe
from torchkiln.lock.entries import Entry, Wheel
from torchkiln.render.dockerfiles import CODE

KERNEL_ROOT = "share/torchkiln/kernel"
"""ipykernel and its dependencies go here, so that the environment has exactly the image's packages."""
MARK = "torchkiln-"
"""MARK plus a wheel's hash names a marker file in its dist-info, which pip removes with the package."""
MARKS = [f"{root}lib/python*/site-packages/*.dist-info/{MARK}*" for root in ("", f"{KERNEL_ROOT}/")]
"""Glob patterns for the marker files, relative to the prefix."""
PYTHON_BYTES = 700_000_000
"""Peak disk space for unpacking Python, with the installer's tools."""
_WORK_WITHOUT_BINARIES = ("debugpy", "tensorboard-data-server")
"""They ask for a newer glibc than torch, and fall back to Python where their compiled part does not load."""
_MIRROR = "etc/torchkiln/mirror"


@dataclass(frozen=True)
class Group:
    """Wheels that are installed together."""

    name: str
    wheels: tuple[Wheel, ...]
    root: str = "."


@dataclass(frozen=True)
class Environment:
    recipe: Recipe
    kernel: tuple[Wheel, ...] = ()
    mirror: str | None = None
    """The profile that pip and the model hub use in it. None keeps an earlier install's profile."""

    @property
    def name(self) -> str:
        return self.recipe.locks.cell.name

    @property
    def identity(self) -> str:
        """A folder can be brought up to date only while this is the same."""
        return f"{self.name} {self.recipe.locks.python.digest[:12]}"

    @cached_property
    def runtime(self) -> dict[Wheel, bytes]:
        if not self.recipe.locks.cell.has_runtime:
            return {}
        filename, data = derived.runtime_wheel(self.recipe.project.runtime)
        return {Wheel("torchkiln-runtime", filename.split("-")[1], filename, len(data), digests.of_bytes(data)): data}

    @cached_property
    def groups(self) -> list[Group]:
        """In the image's order, since two wheels may hold one path."""
        recipe, locks = self.recipe, self.recipe.locks
        groups = [
            Group(layer.name, tuple(wheel for wheel in locks.wheels.entries if wheel.filename in layer.wheels))
            for layer in group_wheels(locks.wheels.entries, recipe.project.matrix.layers)
        ]
        groups.append(Group(locks.flavor, locks.flavor_wheels.beyond(locks.wheels)))
        groups.append(Group("requirements", tuple(recipe.requirements)))
        groups += [Group("runtime", tuple(self.runtime)), Group("kernel", self.kernel, KERNEL_ROOT)]
        return [group for group in groups if group.wheels]

    @property
    def tools(self) -> list[Entry]:
        locks = self.recipe.locks
        return [*locks.python.entries, *locks.micromamba.entries, *locks.uv.entries]

    def wheels(self, lacking_in: Path | None = None) -> list[Wheel]:
        there = {mark.name for pattern in MARKS for mark in lacking_in.glob(pattern)} if lacking_in else set()
        return [wheel for group in self.groups for wheel in group.wheels if MARK + wheel.sha256 not in there]

    def downloads(self, lacking_in: Path | None = None) -> list[Entry]:
        return [*self.tools, *(wheel for wheel in self.wheels(lacking_in) if wheel not in self.runtime)]

    def bytes_needed(self, lacking_in: Path | None = None) -> int:
        return PYTHON_BYTES + int(UNPACKED * sum(wheel.size for wheel in self.wheels(lacking_in)))

    @property
    def glibc_minor(self) -> int:
        """The lowest 2.N on which the environment works."""
        tags = (
            re.findall(r"manylinux_2_(\d+)_", wheel.filename)
            for wheel in self.wheels()
            if wheel.name not in _WORK_WITHOUT_BINARIES
        )
        return max([17, *(min(map(int, minors)) for minors in tags if minors)])

    @property
    def files(self) -> Mapping[str, bytes]:
        """By path below the prefix."""
        described = manifest(self.recipe.project.matrix, self.recipe.locks, off_lock=False)
        for cell in described["cells"]:  # the start check names the one to use instead
            cell["image"] = f"`torchkiln install {cell['name']}`"
        code = {f"{CODE[1:]}/{path}": data for path, data in self.recipe.code.items()}
        mirror = {} if self.mirror is None else {_MIRROR: self.mirror.encode()}
        return code | mirror | {PATH[1:]: json.dumps(described).encode()}

    @property
    def activation(self) -> list[str]:
        """Lines of shell that follow the one that sets $TORCHKILN_PREFIX."""
        lines = ['export PATH="$TORCHKILN_PREFIX/bin:$PATH" PYTHONNOUSERSITE=1', "unset PYTHONHOME"]
        if self.recipe.code:
            lines.append(f'export PYTHONPATH="$TORCHKILN_PREFIX{CODE}${{PYTHONPATH:+:$PYTHONPATH}}"')
        mirror = f'"$TORCHKILN_PREFIX/{_MIRROR}"'
        lines.append(f'[ -n "${{KILN_MIRROR+set}}" ] || [ ! -s {mirror} ] || export KILN_MIRROR="$(cat {mirror})"')
        if self.runtime:
            lines.append('eval "$("$TORCHKILN_PREFIX/bin/python" -I -m kiln.system.environment)"')
        return [*lines, "hash -r 2>/dev/null || true"]
