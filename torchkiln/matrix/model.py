"""The keys of `images/matrix.toml`, documented where they are declared."""

import difflib
import re
from typing import Annotated, Literal, Self

from packaging.requirements import Requirement
from packaging.version import Version
from pydantic import AfterValidator, Field, model_validator

from torchkiln.errors import InputError
from torchkiln.matrix.mirrors import Mirror
from torchkiln.matrix.run_settings import RunSettings
from torchkiln.matrix.table import Table, matching

Platform = Literal["x86_64", "aarch64"]
BASE_FLAVOR = "runtime"
OLDEST_RUNTIME_PYTHON = Version("3.10")
OLDEST_NVCC = Version("12.0")
"""Of those that conda-forge has."""


def _requirement(text: str) -> str:
    requirement = Requirement(text)
    if requirement.url:
        raise ValueError("an address belongs in a file for `--requirements`, not in the matrix")
    return str(requirement)


def _without_secret(address: str) -> str:
    if re.search(r"://(?!([^/:@]*:)?\$\{\w+\}@)[^\s\"]*@", address):
        raise ValueError("a matrix is committed, so write the password as a variable: https://user:${TOKEN}@host/…")
    return address


RequirementText = Annotated[str, AfterValidator(_requirement)]
Name = Annotated[str, matching(r"[a-z0-9]+([._-][a-z0-9]+)*", "lower-case letters, digits and dashes")]
Release = Annotated[str, matching(r"\d+\.\d+\.\d+", 'a release such as "2.14.1"')]
MajorMinor = Annotated[str, matching(r"\d+\.\d+", 'a version such as "3.12"')]
VariableName = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of a variable")]
DebianName = Annotated[str, matching(r"[a-z0-9][a-z0-9+.-]+", "the name of a Debian package")]
ImageReference = Annotated[str, matching(r"[A-Za-z0-9][\w./:@-]*", 'an image such as "ubuntu:22.04"')]
Address = Annotated[str, matching(r"(https?://|\$\{)\S+", "an http or https address"), AfterValidator(_without_secret)]


class Cell(Table):
    torch: Release
    torchvision: Release
    cuda: MajorMinor
    python: MajorMinor
    index: Literal["pypi", "pytorch"] = "pypi"
    """`pytorch` takes torch and torchvision from PyTorch's own index, as `+cuXYZ` builds."""
    architectures: tuple[MajorMinor, ...] = Field(min_length=1)
    """Compute capabilities in the x86_64 wheel."""
    architectures_aarch64: tuple[MajorMinor, ...] = ()
    """The same for the aarch64 wheel. Empty where there is no CUDA wheel for it."""
    min_driver: Annotated[str, matching(r"\d+(\.\d+)*", 'a driver version such as "525.60.13"')]
    constraints: tuple[RequirementText, ...] = ()
    """Limits that the packages' own metadata leaves out."""
    without: tuple[Name, ...] = ()
    """Requirements of the flavours that this cell leaves out."""

    @property
    def name(self) -> str:
        return f"{self.torch}-cuda{self.cuda}"

    @property
    def cuda_tag(self) -> str:
        return "cu" + self.cuda.replace(".", "")

    @property
    def platforms(self) -> tuple[Platform, ...]:
        return ("x86_64", "aarch64") if self.architectures_aarch64 else ("x86_64",)

    @property
    def has_runtime(self) -> bool:
        return Version(self.python) >= OLDEST_RUNTIME_PYTHON

    @property
    def has_stable_bytecode(self) -> bool:
        return Version(self.python) >= Version("3.11")

    @property
    def can_have_nvcc(self) -> bool:
        return Version(self.cuda) >= OLDEST_NVCC

    def architectures_on(self, platform: Platform) -> tuple[str, ...]:
        return self.architectures if platform == "x86_64" else self.architectures_aarch64


class Flavor(Table):
    """What a flavour installs. Every other flavour adds to `runtime`."""

    apt: tuple[DebianName, ...] = ()
    requirements: tuple[RequirementText, ...] = ()
    mamba: bool = False
    """Keep the locked micromamba in the image, as `mamba`."""
    nvcc: bool = False
    """Add the CUDA compiler of the cell's CUDA version, with ninja and make."""


class Image(Table):
    name: Name
    default_cell: str
    suite: Name = "bookworm"
    """The Debian release that the base is bootstrapped from."""
    base: ImageReference | None = None
    """A Debian or Ubuntu image to build on instead."""
    code: tuple[str, ...] = ()
    """Files and folders of the repository that go into the image."""
    requirements: str | None = None
    """A requirements file of the repository, for every image."""
    indexes: tuple[Address, ...] = ()
    """Private Python indexes, searched before the public one. `${NAME}` is read from the environment."""
    build_env: dict[VariableName, str] = Field(default_factory=dict)
    """Variables for building requirements from source in a container of the cell."""
    mirror: Name | None = None
    """The mirror profile that pip, apt, mamba and the model hub use inside the image."""
    source: Address | None = None
    """The repository's address, for the OCI label."""


class Slim(Table):
    """Files of installed wheels that nothing loads."""

    files: tuple[str, ...]
    """Patterns, relative to site-packages."""
    action: Literal["remove", "strip"]
    why: str


class Matrix(Table):
    format: Literal[1] = 1
    image: Image
    cells: tuple[Cell, ...] = Field(min_length=1)
    flavors: dict[Name, Flavor]
    layers: dict[Name, tuple[str, ...]] = Field(default_factory=dict)
    """Groups of wheels by name pattern, from stable to volatile. The first match wins; the rest are `libraries`."""
    slim: tuple[Slim, ...] = ()
    run: RunSettings = RunSettings()
    mirrors: dict[Name, Mirror] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = [cell.name for cell in self.cells]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"the cell {min(twice)} stands twice")
        if self.image.default_cell not in names:
            raise ValueError(f"image.default_cell is {self.image.default_cell!r}; the cells are {', '.join(names)}")
        if BASE_FLAVOR not in self.flavors:
            raise ValueError(f"[flavors.{BASE_FLAVOR}] is missing")
        _without_secret("".join(profile.model_dump_json() for profile in self.mirrors.values()))
        if self.flavors[BASE_FLAVOR].mamba:
            raise ValueError(f"mamba belongs in a flavour other than {BASE_FLAVOR}")
        taken = {"system", "python", "tools", "libraries", "requirements", "code", "image", *self.flavors}
        if clash := taken & set(self.layers):
            raise ValueError(f"layers.{min(clash)} has the name of a flavour or a built-in layer")
        return self

    def cell(self, name: str | None = None) -> Cell:
        """The cell of that name, or the default one."""
        cells = {cell.name: cell for cell in self.cells}
        name = self.image.default_cell if name is None else name
        if name in cells:
            return cells[name]
        near = difflib.get_close_matches(name, cells, n=1)
        hint = f"did you mean {near[0]}? " if near else ""
        raise InputError(f"there is no cell {name!r}.", f"{hint}The cells are {', '.join(cells)}.")

    def flavor(self, name: str) -> Flavor:
        if name not in self.flavors:
            raise InputError(f"there is no flavour {name!r}.", f"use one of {', '.join(self.flavors)}.")
        return self.flavors[name]

    def asks_for_nvcc(self, flavor: str) -> bool:
        return self.flavor(BASE_FLAVOR).nvcc or self.flavor(flavor).nvcc

    def newest_first(self) -> list[Cell]:
        return sorted(self.cells, key=lambda cell: (Version(cell.torch), Version(cell.cuda)), reverse=True)

    def tag(self, cell: Cell, flavor: str) -> str:
        return f"{self.image.name}:{cell.name}-{flavor}"
