"""A matrix and the folders around it."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from pydantic import Field

from torchkiln.errors import InputError, MachineError
from torchkiln.files import sha256_file, sha256_json
from torchkiln.matrix.mirrors import BUILT_IN_MIRRORS, Mirror, Mirrors
from torchkiln.matrix.model import Matrix, Name, Platform
from torchkiln.matrix.table import Table, read_table

MATRIX_FILE = Path("images/matrix.toml")
_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel carries a copy of what a checkout has at its root.
_INSTALLED = (_PACKAGE / "bundled").is_dir()
BUILT_IN_ROOT = _PACKAGE / "bundled" if _INSTALLED else _PACKAGE.parent


class _UserMirrors(Table):
    mirrors: dict[Name, Mirror] = Field(default_factory=dict)


@dataclass(frozen=True)
class Project:
    root: Path
    matrix: Matrix

    @classmethod
    def load(cls, path: Path) -> "Project":
        """`path` is a matrix, or a folder that holds `images/matrix.toml`."""
        file = path / MATRIX_FILE if path.is_dir() else path
        if not file.is_file():
            raise InputError(f"there is no matrix at {file}.", "check --matrix, or start one with `torchkiln init`.")
        folder = file.resolve().parent
        return cls(folder.parent if folder.name == "images" else folder, read_table(file, Matrix))

    @classmethod
    def find(cls) -> "Project":
        """The matrix in or above the current folder, or else the built-in one."""
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (folder / MATRIX_FILE).is_file():
                return cls.load(folder)
        return cls.load(_writable_copy() if _INSTALLED else BUILT_IN_ROOT)

    @property
    def images(self) -> Path:
        return self.root / "images"

    @property
    def lockfiles(self) -> Path:
        return self.root / "lockfiles"

    @property
    def runtime(self) -> Path:
        """The runtime's source: the project's own where it is a checkout of torchkiln."""
        return self._own_or_shipped("runtime", "kiln/__init__.py")

    @property
    def templates(self) -> Path:
        return self._own_or_shipped("templates", "Dockerfile.stack.j2")

    def _own_or_shipped(self, folder: str, marker: str) -> Path:
        return (self.root if (self.root / folder / marker).is_file() else BUILT_IN_ROOT) / folder

    def mirrors(self, names: Iterable[str] = ()) -> Mirrors:
        file = platformdirs.user_config_path("torchkiln") / "mirrors.toml"
        own = read_table(file, _UserMirrors).mirrors if file.is_file() else {}
        return Mirrors.named(names, BUILT_IN_MIRRORS | self.matrix.mirrors | own)


def cache_folder() -> Path:
    """Always a folder named `torchkiln`: `prune` empties it, and TORCHKILN_CACHE may point at the user's data."""
    usual = platformdirs.user_cache_path("torchkiln")
    # AutoDL's and SCNet's system disks are small.
    known = (Path.home() / "autodl-tmp", Path("/root/private_data"))
    disks = [disk / ".cache" for disk in known if os.access(disk, os.W_OK)]
    default = disks[0] if disks and not usual.exists() and not os.environ.get("XDG_CACHE_HOME") else usual
    named = Path(os.environ.get("TORCHKILN_CACHE") or default).expanduser().resolve()
    return named if named.name == "torchkiln" else named / "torchkiln"


def host_platform() -> Platform:
    match platform.machine().lower():
        case "x86_64" | "amd64":
            return "x86_64"
        case "aarch64" | "arm64":
            return "aarch64"
        case other:
            raise MachineError(f"torch has no CUDA wheels for {other}.", "build on an x86_64 or aarch64 machine.")


def _writable_copy() -> Path:
    """A copy of the built-in matrix, so that new locks and pushed digests are not written to site-packages."""
    folders = ("images", "lockfiles")
    files = sorted(file for folder in folders for file in (BUILT_IN_ROOT / folder).rglob("*") if file.is_file())
    copy = cache_folder() / "projects" / sha256_json([sha256_file(file) for file in files])[:16]
    if not copy.is_dir():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
            for folder in folders:
                shutil.copytree(BUILT_IN_ROOT / folder, Path(scratch, "copy", folder), copy_function=shutil.copyfile)
            Path(scratch, "copy").rename(copy)
    return copy
