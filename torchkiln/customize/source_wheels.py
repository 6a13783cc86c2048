"""Wheels that are built from source. A pure one can be built again to the same bytes; any other is committed."""

import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from packaging.utils import parse_wheel_filename

from torchkiln import progress
from torchkiln.clients import daemon, process
from torchkiln.clients.process import ClientError, try_mirrors
from torchkiln.clients.pypi import (
    ALL_PACKAGES,
    Indexes,
    Target,
    build_wheel,
    download_source,
    download_wheel,
    uv_resolve,
)
from torchkiln.clients.store import Store
from torchkiln.customize import local_projects
from torchkiln.customize.project_files import build_system
from torchkiln.customize.requirements_file import local_folder, local_path
from torchkiln.errors import InputError, MachineError
from torchkiln.files import sha256_file, sha256_json, write_text
from torchkiln.lock.requests import ImageLocks
from torchkiln.lockfile import Wheel
from torchkiln.matrix.mirrors import expand_variables
from torchkiln.matrix.project import host_platform

COMMITTED = "committed"
"""In place of the inputs of a wheel that cannot be made again."""
_WITH_SETTINGS = "-settings"
_KEEP_ALL = "# These wheels cannot be built again to the same bytes, so commit them.\n!*\n"
Kind = Literal["shared", "link", "cell", "without torch"]
"""A shared wheel serves every cell, as does the link to a local project. One built without torch is used only where no
container can run."""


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
    def backend_limits(self) -> list[str]:
        """Later versions of setuptools have no pkg_resources, which many older setup.py files import."""
        setup = self.project / "setup.py"
        return ["setuptools<81"] if setup.is_file() and b"pkg_resources" in setup.read_bytes() else []

    @property
    def needs_torch(self) -> bool:
        """If torch cannot be imported, many setup.py files silently skip their extension."""
        setup = self.project / "setup.py"
        imports = setup.is_file() and re.search(rb"(?m)^\s*(import|from) torch\b", setup.read_bytes())
        return bool(imports) or (".cu" in self.suffixes and local_projects.is_compiled(self.project))


@dataclass(frozen=True)
class WheelFolders:
    """Beside the locks. The usual .gitignore hides a folder called wheels, so what must be committed is elsewhere."""

    root: Path
    locks: ImageLocks

    @property
    def shared(self) -> Path:
        return self.root / "wheels"

    @property
    def links(self) -> Path:
        return self.root / "built"

    @property
    def cell(self) -> Path:
        """A wheel's name does not say which torch it was built against. Format 1 has this folder among the shared."""
        name = f"{self.locks.cell.name}-{self.locks.platform}"
        return self.shared / name if (self.shared / name).is_dir() else self.links / name

    def find(self, filename: str) -> Path | None:
        return next(
            (each / filename for each in (self.cell, self.links, self.shared) if (each / filename).exists()), None
        )

    def urls(self) -> list[str]:
        return [each.as_uri() for each in (self.cell, self.links, self.shared) if each.is_dir()]


@dataclass(frozen=True)
class SourceWheels:
    folders: WheelFolders
    workspace: Path
    """The folder that `torchkiln run` mounts."""
    build_env: Mapping[str, str]
    indexes: list[Indexes]
    store: Store
    build_in_cell: Callable[[SourceTree, Path], Path] | None
    """Builds a wheel into a folder, in a container of the cell. If None, nothing is built."""

    def get_or_build(self, source: Source, inputs: Sequence[str] = ()) -> Path | None:
        """`inputs` are those of an earlier build to repeat: its commit, and the pins of its build backend."""
        pointers = self._pointers(source)
        for kind, pointer in pointers.items():
            is_there = pointer.exists() and (wheel := pointer.with_name(_read_pointer(pointer)[0])).exists()
            if is_there and (kind != "without torch" or self._why_no_container()):
                return wheel
        if not self.build_in_cell:
            return None
        with progress.task(f"build a wheel of {source.name}"), self.store.scratch() as scratch:
            try:
                built, kind, inputs = self._build(source, inputs, scratch)
            except ClientError as failure:
                raise InputError(
                    f"{source.location}: cannot build a wheel of {source.name}:\n{failure.tail(10)}",
                    "check the network, its name, URL and hash; pin a version that has a wheel; or give a wheel file.",
                ) from None
            if kind != "shared":
                write_text(self.folders.links / ".gitignore", _KEEP_ALL)
            return _save_wheel(built, built.name, pointers[kind], inputs)

    def inputs_of(self, filename: str) -> str | None:
        """For the lock's header. None for a wheel that is not made here."""
        if not (wheel := self.folders.find(filename)):
            return None
        pointers = map(_read_pointer, wheel.parent.glob("*.txt"))
        return next((" ".join(inputs) for name, *inputs in pointers if name == filename), "") or COMMITTED

    def restore(self, wheel: Wheel, source: Source, inputs: Sequence[str]) -> None:
        """Makes a locked wheel again, in a clone that lacks it."""
        is_stored, found = self.store.has(wheel.sha256), self.folders.find(wheel.filename)
        if is_stored and not found and COMMITTED not in inputs:
            _save_wheel(self.store.verified(wheel), wheel.filename, self._pointers(source)["shared"], inputs)
        if is_stored or (found and self.store.add_copy(found) == wheel.sha256):
            return
        fix = f"where it was locked, run `git add --force {self.folders.root.name}` and commit; "
        fix += f"or build it anew with `torchkiln lock --upgrade-package {wheel.name}`."
        if COMMITTED in inputs:
            state = "is another file, or a Git LFS pointer, in" if found else "is missing from"
            raise InputError(f"{wheel.filename} was built when it was locked, and {state} {self.folders.root}.", fix)
        self.forget(source)
        if (made := self.get_or_build(source, inputs)) and self.store.add_copy(made) != wheel.sha256:
            made.unlink()
            raise InputError(f"{source.location}: {source.name} no longer gives the wheel that was locked.", fix)

    def forget(self, source: Source) -> None:
        for pointer in self._pointers(source).values():
            pointer.unlink(missing_ok=True)

    def had_settings(self, filename: str) -> bool:
        return any(_read_pointer(each)[0] == filename for each in self.folders.shared.glob(f"*{_WITH_SETTINGS}.txt"))

    def _pointers(self, source: Source) -> dict[Kind, Path]:
        """Each file holds a wheel's name and its inputs. They are named by a digest, since a URL may hold a token."""
        key, folders = [source_digest(source.name), source.hashes, *source.config_settings], self.folders
        shared = folders.shared / f"{sha256_json(key)[:16]}{_WITH_SETTINGS if source.config_settings else ''}.txt"
        own = folders.cell / f"{sha256_json([key, dict(self.build_env)])[:16]}.txt"
        no_torch = own.with_stem(f"{own.stem}-no-torch")
        return {"cell": own, "link": folders.links / shared.name, "shared": shared, "without torch": no_torch}

    def _build(self, source: Source, inputs: Sequence[str], scratch: Path) -> tuple[Path, Kind, Sequence[str]]:
        address, key = expand_variables(source.name), f"key={source_digest(source.name)}"
        if (path := local_path(address)) and not path.exists():
            raise ClientError("there is no such file")
        if urlsplit(address).path.endswith(".whl"):
            arguments = (address, source.hashes, self.folders.locks.cell.python)
            return try_mirrors(self.indexes, lambda each: download_wheel(*arguments, each, scratch)), "shared", [key]
        if folder := local_folder(address):
            return (*self._build_local(source, folder, scratch), [COMMITTED])
        commit = next((word.removeprefix("commit=") for word in inputs if word.startswith("commit=")), None)

        def unpack(indexes: Indexes) -> SourceTree:
            shutil.rmtree(root := scratch / "source", ignore_errors=True)
            return SourceTree(source, root, download_source(_at_commit(address, commit), source.hashes, indexes, root))

        tree = try_mirrors(self.indexes, unpack)
        if not inputs:
            inputs = [key, *self._backend_pins(tree, scratch)]
            if address.startswith("git+"):
                inputs.append("commit=" + process.run(["git", "rev-parse", "HEAD"], cwd=tree.root).strip())
        built, kind = self._build_tree(tree, [word for word in inputs if "==" in word], scratch)
        if kind != "shared":
            return built, kind, [COMMITTED]
        return local_projects.normalized(built, scratch), kind, inputs

    def _build_local(self, source: Source, folder: Path, scratch: Path) -> tuple[Path, Kind]:
        def copied() -> SourceTree:
            return SourceTree(source, root := local_projects.copy_project(folder, scratch / "source"), root)

        if local_projects.is_compiled(folder):
            built, kind = self._build_tree(copied(), (), scratch)
            return built, "link" if kind == "shared" else kind
        if not folder.is_relative_to(self.workspace):
            raise InputError(
                f"{source.location}: {folder} is outside {self.workspace}, so the image cannot reach it.",
                "move it into the repository, or build it (`pip wheel --no-deps`) and name the wheel.",
            )
        whole = None
        if not (metadata := local_projects.static_metadata(folder)):
            tree = copied()
            try:
                whole = build_on_host(tree, (), self.indexes, scratch)
            except ClientError:
                if not tree.needs_torch:
                    raise
                whole = self._build_tree(tree, (), scratch)[0]
            metadata = local_projects.built_metadata(whole)
        return local_projects.write_link(folder, self.workspace, metadata, whole, scratch), "link"

    def _backend_pins(self, tree: SourceTree, scratch: Path) -> list[str]:
        """Another version of setuptools writes other metadata."""
        (folder := scratch / "backend").mkdir()
        (folder / "constraints.txt").write_text("\n".join(tree.backend_limits))
        host = Target(f"{sys.version_info.major}.{sys.version_info.minor}", host_platform(), "2.28")
        requires = build_system(tree.project)["requires"]
        with suppress(ClientError):  # the build reports it
            if not tree.needs_torch:
                return try_mirrors(self.indexes, lambda each: uv_resolve(requires, host, each, folder, [ALL_PACKAGES]))
        return []

    def _build_tree(self, tree: SourceTree, backend_pins: Sequence[str], scratch: Path) -> tuple[Path, Kind]:
        source, no_container = tree.source, self._why_no_container()
        if no_container or not tree.needs_torch:
            try:
                built = build_on_host(tree, backend_pins, self.indexes, scratch)
                if all(tag.platform == "any" for tag in parse_wheel_filename(built.name)[3]):
                    if not tree.needs_torch:
                        return built, "shared"
                    progress.warn(
                        f"{source.name} was built without torch, and may lack its extension: {no_container}.\n"
                        "To build it in the cell, delete this lock and lock again on a machine with Docker."
                    )
                    return built, "without torch"
            except ClientError:
                if not tree.needs_torch and not tree.suffixes & local_projects.COMPILED_SUFFIXES:
                    raise
        if no_container:
            raise InputError(
                f"{source.location}: {source.name} has compiled code, which is built in a container of the cell; "
                f"but {no_container}.",
                f"run `torchkiln lock` with this file on an {self.folders.locks.platform} machine that has Docker, "
                f"and copy {self.folders.root.name} here.",
            )
        assert self.build_in_cell
        return self.build_in_cell(tree, scratch), "cell"

    def _why_no_container(self) -> str | None:
        if (platform := self.folders.locks.platform) != host_platform():
            return f"this machine is not {platform}"
        try:
            daemon.connect()
        except MachineError as error:
            return error.cause.removesuffix(".")
        return None


def build_on_host(tree: SourceTree, backend_pins: Sequence[str], indexes: list[Indexes], scratch: Path) -> Path:
    """From a copy, since a build leaves its objects in the tree."""
    shutil.rmtree(folder := scratch / "host", ignore_errors=True)
    project = shutil.copytree(tree.root, folder / "copy", symlinks=True) / tree.project.relative_to(tree.root)
    settings, pins = tree.source.config_settings, [*backend_pins, *tree.backend_limits]
    return try_mirrors(indexes, lambda each: build_wheel(project, settings, pins, each, folder))


def _at_commit(address: str, commit: str | None) -> str:
    if not commit:
        return address
    start, host, path, fragment = re.findall(r"^(.*?://)([^/]*)([^@#]*)[^#]*(.*)", address)[0]
    return f"{start}{host}{path}@{commit}{fragment}"


def _read_pointer(pointer: Path) -> list[str]:
    return pointer.read_text().split() or [""]


def _save_wheel(built: Path, filename: str, pointer: Path, inputs: Sequence[str]) -> Path:
    pointer.parent.mkdir(parents=True, exist_ok=True)
    for other in pointer.parent.glob("*.txt"):
        if _read_pointer(other)[0] == filename:  # built with other settings; this wheel replaces it
            other.unlink()
    shutil.copyfile(built, pointer.with_name(filename))
    write_text(pointer, " ".join([filename, *inputs]) + "\n")
    return pointer.with_name(filename)


def source_digest(source: str) -> str:
    """A local file or project is identified by its contents, so that a lock is valid in any checkout."""
    if not (path := local_path(source)):
        return sha256_json(source)[:16]
    if path.is_dir():
        return local_projects.folder_digest(path)[:16]
    return sha256_file(path)[:16] if path.exists() else path.name
