"""The keys of `images/matrix.toml`, documented where they are declared. The reference shows the docstrings."""

import difflib
import re
from typing import Annotated, Literal, Self

from packaging.requirements import Requirement
from packaging.version import Version
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from torchkiln.errors import InputError
from torchkiln.matrix.mirrors import Mirror
from torchkiln.matrix.table import Table, matching

_SIZE = r"(?i)(\d+) ?([kmg])(?:i?b|i)?"
_SECRET_NAME = r"(?i)(^|_)(token|key|key_id|pwd|credentials)$|secret|passw"


class Mount(Table):
    source: Annotated[str, matching(r"[^\n\0]+", "a path")]
    """A path on the host. `~` is the home folder, and a relative path starts at the current one."""
    target: Annotated[str, matching(r"/[^\n\0]*", "an absolute path")]
    """An absolute path in the container."""
    read_only: bool = False
    """Mount it read-only."""


class RunSettings(Table):
    shm_size: Annotated[str, matching(_SIZE, 'a size such as "8g" or "512m"')] = "8g"
    """Size of `/dev/shm`, the shared memory that data loader workers and NCCL use."""
    ulimits: dict[Annotated[str, matching(r"[a-z]+", "a limit such as memlock")], int] = Field(default_factory=dict)
    """Resource limits by name, such as `memlock`. Each sets the soft and the hard limit; -1 is unlimited."""
    gpus: Literal["all"] | NonNegativeInt = "all"
    """Number of GPUs for the container, or `all`. Job specs for Kubernetes, Slurm and SCNet read `all` as 1."""
    mounts: tuple[Mount, ...] = ()
    """Host paths to mount into the container."""
    stop_timeout: PositiveInt = 60
    """Seconds between the stop signal and the kill."""

    @property
    def shm_bytes(self) -> int:
        ((count, unit),) = re.findall(_SIZE, self.shm_size)
        return int(count) * 1024 ** (1 + "kmg".index(unit.lower()))


Platform = Literal["x86_64", "aarch64"]
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
"""What Debian and Docker call each platform."""
BASE_FLAVOR = "runtime"
OLDEST_RUNTIME_PYTHON = Version("3.10")
OLDEST_NVCC = Version("12.0")
"""The oldest that conda-forge has."""


def _requirement(text: str) -> str:
    requirement = Requirement(text)
    if requirement.url:
        raise ValueError("a URL belongs in a file for `--requirements`, not in the matrix")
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
    """A cell is one PyTorch version on one CUDA version. Its name is `TORCH-cudaCUDA`."""

    torch: Release
    """PyTorch version, such as `"2.14.1"`."""
    torchvision: Release
    """The matching torchvision version."""
    cuda: MajorMinor
    """CUDA version, such as `"13.0"`."""
    python: MajorMinor
    """Python version, such as `"3.12"`. Below 3.10 an image has no runtime: no start check, and no `train`."""
    index: Literal["pypi", "pytorch"] = "pypi"
    """`pytorch` takes torch and torchvision from PyTorch's own index, as `+cuXYZ` builds."""
    architectures: tuple[MajorMinor, ...] = Field(min_length=1)
    """GPU compute capabilities that the x86_64 wheel supports."""
    architectures_aarch64: tuple[MajorMinor, ...] = ()
    """The same for the aarch64 CUDA wheel, if there is one. With this key, the cell is locked for aarch64 too."""
    min_driver: Annotated[str, matching(r"\d+(\.\d+)*", 'a driver version such as "525.60.13"')]
    """The oldest NVIDIA driver that works."""
    constraints: tuple[RequirementText, ...] = ()
    """Version constraints that the packages' own metadata leaves out, such as `"numpy<2"`."""
    without: tuple[Name, ...] = ()
    """Requirements of the flavors that this cell leaves out."""

    @property
    def name(self) -> str:
        return f"{self.torch}-cuda{self.cuda}"

    @property
    def cuda_tag(self) -> str:
        return "cu" + self.cuda.replace(".", "")

    @property
    def torch_pins(self) -> dict[str, str]:
        build = f"+{self.cuda_tag}" if self.index == "pytorch" else ""
        return {"torch": self.torch + build, "torchvision": self.torchvision + build}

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
    """A flavor is a set of packages to install. `runtime` must exist, and every other flavor adds to it.

    The runtime's own dependencies are always installed.
    """

    apt: tuple[DebianName, ...] = ()
    """System packages."""
    requirements: tuple[RequirementText, ...] = ()
    """Python requirements. Only wheels are installed."""
    mamba: bool = False
    """Keep the locked micromamba in the image, as `mamba`. Not allowed in `runtime`."""
    nvcc: bool = False
    """Add the CUDA compiler of the cell's CUDA version, with ninja and make."""


class Image(Table):
    """What all images of the matrix share."""

    name: Name
    """The image name, as in `NAME:CELL-FLAVOR`."""
    default_cell: str
    """The cell that commands use when none is named."""
    suite: Name = "bookworm"
    """The Debian release that the base image is bootstrapped from."""
    base: ImageReference | None = None
    """A Debian or Ubuntu image to build on instead."""
    code: tuple[str, ...] = ()
    """Files and folders of your repository to copy into the image."""
    requirements: str | None = None
    """Your repository's requirements, installed in every image: a pip requirements file, `pyproject.toml`, `setup.py`,
    `uv.lock`, `pylock.toml` or conda's `environment.yml`."""
    extras: tuple[str, ...] = ()
    """Extras of that project to install too."""
    groups: tuple[str, ...] = ()
    """Its dependency groups to install too."""
    indexes: tuple[Address, ...] = ()
    """Private Python indexes, searched before the public one. `${NAME}` is read from the environment."""
    build_env: dict[VariableName, str] = Field(default_factory=dict)
    """Environment variables for building requirements from source, such as `{ MAX_JOBS = "4" }`. The matrix is
    committed, so put no secrets here."""
    env: dict[VariableName, str] = Field(default_factory=dict)
    """Environment variables of the image. Anyone with the image can read them, so a secret is refused."""
    ca_certificates: tuple[str, ...] = ()
    """PEM files of your repository, with certificate authorities that programs in the image should trust too."""
    mirror: Name | None = None
    """The mirror profile that pip, apt, mamba and the model hub use inside the image."""
    source: Address | None = None
    """The repository's URL, for the OCI source label."""


class Slim(Table):
    """A rule that removes or strips files of installed wheels that nothing loads, to make the image smaller.

    Each package's `RECORD` stays correct, and the image's manifest lists every affected file under `slimmed`.
    """

    files: tuple[str, ...]
    """Glob patterns, relative to site-packages."""
    action: Literal["remove", "strip"]
    """`remove` deletes the files, and `strip` removes their debug sections."""
    why: str
    """Why nothing needs what is removed."""


class Matrix(Table):
    format: Literal[1] = 1
    """Version of the file format."""
    image: Image
    """The image's name, base and additions."""
    cells: tuple[Cell, ...] = Field(min_length=1)
    """The combinations of PyTorch, CUDA and Python."""
    flavors: dict[Name, Flavor]
    """The sets of packages, by name."""
    layers: dict[Name, tuple[str, ...]] = Field(default_factory=dict)
    """`NAME = ["pattern", …]` puts the wheels whose names match into one image layer. The first match wins, and all
    other wheels form the layer `libraries`. Layers stack in this order, so list those that change least first."""
    slim: tuple[Slim, ...] = ()
    """Rules that make the image smaller."""
    run: RunSettings = RunSettings()
    """How containers of the image are started."""
    mirrors: dict[Name, Mirror] = Field(default_factory=dict)
    """Your own mirror profiles, by name."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = [cell.name for cell in self.cells]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"the cell {min(twice)} is listed twice")
        if self.image.default_cell not in names:
            raise ValueError(f"image.default_cell is {self.image.default_cell!r}; the cells are {', '.join(names)}")
        if BASE_FLAVOR not in self.flavors:
            raise ValueError(f"[flavors.{BASE_FLAVOR}] is missing")
        _without_secret("".join(profile.model_dump_json() for profile in self.mirrors.values()))
        for name, value in self.image.env.items():
            if re.search(_SECRET_NAME, name) or re.search(r"://[^/\s]*@", value):
                raise ValueError(f"image.env.{name} would put a secret into the image: pass it with `run -e {name}`")
        if self.flavors[BASE_FLAVOR].mamba:
            raise ValueError(f"mamba belongs in a flavor other than {BASE_FLAVOR}")
        taken = {"system", "python", "tools", "libraries", "requirements", "code", "image", *self.flavors}
        if clash := taken & set(self.layers):
            raise ValueError(f"layers.{min(clash)} has the name of a flavor or a built-in layer")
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
            raise InputError(f"there is no flavor {name!r}.", f"use one of {', '.join(self.flavors)}.")
        return self.flavors[name]

    def asks_for_nvcc(self, flavor: str) -> bool:
        return self.flavor(BASE_FLAVOR).nvcc or self.flavor(flavor).nvcc

    def newest_first(self) -> list[Cell]:
        return sorted(self.cells, key=lambda cell: (Version(cell.torch), Version(cell.cuda)), reverse=True)

    def tag(self, cell: Cell, flavor: str) -> str:
        return f"{self.image.name}:{cell.name}-{flavor}"
