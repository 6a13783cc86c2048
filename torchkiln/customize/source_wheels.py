"""Wheels built once from source and kept beside the lock, since a second build could give different bytes."""

import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from packaging.utils import parse_wheel_filename

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.process import ClientError, try_mirrors
from torchkiln.clients.pypi import Indexes, download_source, pip_wheel
from torchkiln.clients.store import Store
from torchkiln.errors import InputError, MachineError
from torchkiln.files import sha256_file, sha256_json, write_text
from torchkiln.lock.requests import ImageLocks
from torchkiln.matrix.mirrors import expand_variables
from torchkiln.matrix.project import host_platform

_COMPILED = {".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx", ".f90"}
_WITH_SETTINGS = "-settings"
Kind = Literal["shared", "cell", "without torch"]
"""A shared wheel serves every cell. One built without torch is used only where no container can run."""


@dataclass(frozen=True)
class Source:
    name: str
    """A URL or a pin."""
    location: str
    hashes: tuple[str, ...] = ()
    config_settings: tuple[str, ...] = ()


@dataclass(frozen=True)
class SourceTree:
    source: Source
    root: Path
    project: Path
    """At or below `root`."""

    @property
    def suffixes(self) -> set[str]:
        return {file.suffix for file in self.project.rglob("*")}

    @property
    def needs_torch(self) -> bool:
        """If torch cannot be imported, many setup.py files silently skip their extension."""
        setup = self.project / "setup.py"
        imports = setup.is_file() and re.search(rb"(?m)^\s*(import|from) torch\b", setup.read_bytes())
        return bool(imports) or ".cu" in self.suffixes


def cell_folder(folder: Path, locks: ImageLocks) -> Path:
    """A wheel's name does not say which torch it was built against."""
    return folder / f"{locks.cell.name}-{locks.platform}"


@dataclass(frozen=True)
class SourceWheels:
    folder: Path
    locks: ImageLocks
    build_env: Mapping[str, str]
    indexes: list[Indexes]
    store: Store
    build_in_cell: Callable[[SourceTree, Path], Path] | None
    """Builds a wheel into a folder, in a container of the cell. If None, nothing is built."""

    def get_or_build(self, source: Source) -> Path | None:
        # Each of these files holds a wheel's name. They are named by a digest, since a URL may hold a token.
        key = [source_digest(source.name), source.hashes, *source.config_settings]
        shared = self.folder / f"{sha256_json(key)[:16]}{_WITH_SETTINGS if source.config_settings else ''}.txt"
        own = cell_folder(self.folder, self.locks) / f"{sha256_json([key, dict(self.build_env)])[:16]}.txt"
        no_torch = own.with_stem(f"{own.stem}-no-torch")
        pointers: dict[Kind, Path] = {"cell": own, "shared": shared, "without torch": no_torch}
        for kind, pointer in pointers.items():
            is_there = pointer.exists() and (wheel := pointer.with_name(pointer.read_text().strip())).exists()
            if is_there and (kind != "without torch" or self._why_no_container()):
                return wheel
        if not self.build_in_cell:
            return None
        with progress.task(f"build a wheel of {source.name}"), self.store.scratch() as scratch:
            try:
                built, kind = self._build(source, scratch, self.build_in_cell)
            except ClientError as failure:
                raise InputError(
                    f"{source.location}: cannot build a wheel of {source.name}:\n{failure.tail()}",
                    "check its name, URL and hash, pin a version that has a wheel, or give a wheel file instead.",
                ) from None
            return _save_wheel(built, pointers[kind])

    def had_settings(self, filename: str) -> bool:
        return any(pointer.read_text().strip() == filename for pointer in self.folder.glob(f"*{_WITH_SETTINGS}.txt"))

    def _build(self, source: Source, scratch: Path, in_cell: Callable[[SourceTree, Path], Path]) -> tuple[Path, Kind]:
        def on_host(address: str) -> Path:
            (folder := scratch / "host").mkdir()
            arguments = (address, source.hashes, source.config_settings, self.locks.cell.python)
            return try_mirrors(self.indexes, lambda indexes: pip_wheel(*arguments, indexes, folder))

        def unpack(indexes: Indexes) -> SourceTree:
            shutil.rmtree(root := scratch / "source", ignore_errors=True)
            return SourceTree(
                source, root, download_source(expand_variables(source.name), source.hashes, indexes, root)
            )

        if urlsplit(source.name).path.endswith(".whl"):
            return on_host(expand_variables(source.name)), "shared"
        tree, no_container = try_mirrors(self.indexes, unpack), self._why_no_container()
        if no_container or not tree.needs_torch:
            # A copy, since a build leaves its objects in the tree.
            copy = shutil.copytree(tree.root, scratch / "copy", symlinks=True)
            try:
                built = on_host((copy / tree.project.relative_to(tree.root)).as_uri())
                if all(tag.platform == "any" for tag in parse_wheel_filename(built.name)[3]):
                    if not tree.needs_torch:
                        return built, "shared"
                    progress.warn(
                        f"{source.name} was built without torch, and may lack its extension: {no_container}.\n"
                        "To build it in the cell, delete this lock and lock again on a machine with Docker."
                    )
                    return built, "without torch"
            except ClientError:
                if not tree.needs_torch and not tree.suffixes & _COMPILED:
                    raise
        if no_container:
            raise InputError(
                f"{source.location}: {source.name} has compiled code, which is built in a container of the cell; "
                f"but {no_container}.",
                f"run `torchkiln lock` with this file on an {self.locks.platform} machine that has Docker, "
                f"and copy {self.folder.parent.name} here.",
            )
        return in_cell(tree, scratch), "cell"

    def _why_no_container(self) -> str | None:
        if self.locks.platform != host_platform():
            return f"this machine is not {self.locks.platform}"
        try:
            daemon.connect()
        except MachineError as error:
            return error.cause.removesuffix(".")
        return None


def _save_wheel(built: Path, pointer: Path) -> Path:
    pointer.parent.mkdir(parents=True, exist_ok=True)
    for other in pointer.parent.glob("*.txt"):
        if other.read_text().strip() == built.name:  # built with other settings; this wheel replaces it
            other.unlink()
    shutil.copyfile(built, pointer.with_name(built.name))
    write_text(pointer, built.name + "\n")
    return pointer.with_name(built.name)


def source_digest(source: str) -> str:
    """A local file is identified by its contents, so that a lock is valid in any checkout."""
    if source.startswith("file://"):
        return sha256_file(Path(unquote(urlsplit(source).path)))[:16]
    return sha256_json(source)[:16]
