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
    where: str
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

    def of(self, source: Source) -> Path | None:
        # Named by a digest, since the URL may hold a token or a path of this machine.
        key = [source_digest(source.name), source.hashes, *source.config_settings]
        shared = self.folder / f"{sha256_json(key)[:16]}{_WITH_SETTINGS if source.config_settings else ''}.txt"
        own = cell_folder(self.folder, self.locks) / f"{sha256_json([key, dict(self.build_env)])[:16]}.txt"
        notes: dict[Kind, Path] = {
            "cell": own,
            "shared": shared,
            "without torch": own.with_stem(f"{own.stem}-no-torch"),
        }
        for kind, note in notes.items():
            is_there = note.exists() and (wheel := note.with_name(note.read_text().strip())).exists()
            if is_there and (kind != "without torch" or self._no_container()):
                return wheel
        if not self.build_in_cell:
            return None
        with progress.task(f"build a wheel of {source.name}"), self.store.scratch() as scratch:
            try:
                made, kind = self._make(source, scratch, self.build_in_cell)
            except ClientError as failure:
                raise InputError(
                    f"{source.where}: cannot build a wheel of {source.name}:\n{failure.tail()}",
                    "check its name, URL and hash, pin a version that has a wheel, or give a wheel file instead.",
                ) from None
            return _save_wheel(made, notes[kind])

    def had_settings(self, filename: str) -> bool:
        return any(note.read_text().strip() == filename for note in self.folder.glob(f"*{_WITH_SETTINGS}.txt"))

    def _make(self, source: Source, scratch: Path, in_cell: Callable[[SourceTree, Path], Path]) -> tuple[Path, Kind]:
        def on_host(address: str) -> Path:
            (folder := scratch / "host").mkdir()
            asked = (address, source.hashes, source.config_settings, self.locks.cell.python)
            return try_mirrors(self.indexes, lambda at: pip_wheel(*asked, at, folder))

        def unpack(at: Indexes) -> SourceTree:
            shutil.rmtree(root := scratch / "source", ignore_errors=True)
            return SourceTree(source, root, download_source(expand_variables(source.name), source.hashes, at, root))

        if _is_wheel(source.name):
            return on_host(expand_variables(source.name)), "shared"
        unpacked, obstacle = try_mirrors(self.indexes, unpack), self._no_container()
        if obstacle or not unpacked.needs_torch:
            # A copy, since a build leaves its objects in the tree.
            copy = shutil.copytree(unpacked.root, scratch / "copy", symlinks=True)
            try:
                made = on_host((copy / unpacked.project.relative_to(unpacked.root)).as_uri())
                if all(tag.platform == "any" for tag in parse_wheel_filename(made.name)[3]):
                    if not unpacked.needs_torch:
                        return made, "shared"
                    progress.warn(
                        f"{source.name} was built without torch, and may lack its extension: {obstacle}.\n"
                        "To build it in the cell, delete this lock and lock again on a machine with Docker."
                    )
                    return made, "without torch"
            except ClientError:
                if not unpacked.needs_torch and not unpacked.suffixes & _COMPILED:
                    raise
        if obstacle:
            raise InputError(
                f"{source.where}: {source.name} has compiled code, which is built in a container of the cell; "
                f"but {obstacle}.",
                f"run `torchkiln lock` with this file on an {self.locks.platform} machine that has Docker, "
                f"and copy {self.folder.parent.name} here.",
            )
        return in_cell(unpacked, scratch), "cell"

    def _no_container(self) -> str | None:
        if self.locks.platform != host_platform():
            return f"this machine is not {self.locks.platform}"
        try:
            daemon.connect()
        except MachineError as error:
            return error.cause.removesuffix(".")
        return None


def _save_wheel(made: Path, note: Path) -> Path:
    note.parent.mkdir(parents=True, exist_ok=True)
    for other in note.parent.glob("*.txt"):
        if other.read_text().strip() == made.name:  # built with other settings; this wheel replaces it
            other.unlink()
    shutil.copyfile(made, note.with_name(made.name))
    write_text(note, made.name + "\n")
    return note.with_name(made.name)


def _is_wheel(source: str) -> bool:
    return urlsplit(source).path.endswith(".whl")


def source_digest(source: str) -> str:
    """A local file is identified by its contents, so that a lock is valid in any checkout."""
    if source.startswith("file://"):
        return sha256_file(Path(unquote(urlsplit(source).path)))[:16]
    return sha256_json(source)[:16]
