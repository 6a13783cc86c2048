"""One build step: a Dockerfile, the images that it starts from, and its build context."""

import io
import shlex
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path, PurePosixPath

from debian.debfile import DebFile
from flit_core.wheel import WheelBuilder

from torchkiln.clients import conda
from torchkiln.clients.store import Store
from torchkiln.errors import InputError
from torchkiln.files import Files, sha256_bytes, sha256_json, source_files, write_files
from torchkiln.lockfile import CondaPackage, Deb, Entry, Wheel

STAGE_REPOSITORY = "torchkiln-stage"
# Every file's time, and the image's: 2024-01-01.
EPOCH = 1704067200
_CHUNK_BYTES = 2**20
_MERGED_INTO_USR = ("bin", "sbin", "lib", "lib64")


@dataclass(frozen=True)
class GeneratedFile:
    """A file that the host generates from locked files."""

    name: str
    """Stands for `write` in the step's digest: change it when `write` gives different bytes."""
    sources: tuple[Entry, ...]
    write: Callable[[Store, Path], None]


ContextFile = bytes | Entry | GeneratedFile


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    dockerfile: str
    files: Mapping[str, ContextFile] = field(default_factory=dict)
    images: Mapping[str, "Step | str"] = field(default_factory=dict)
    """By build argument."""
    keep: bool = False
    """Later builds start here. The other steps' images are removed once they have been used."""
    base_digest: str = ""
    """Identifies the user's base image, if the step starts from it."""

    @cached_property
    def digest(self) -> str:
        files = {path: _file_digest(file) for path, file in self.files.items()}
        return sha256_json([self.dockerfile, files, self.arguments, self.base_digest])

    @property
    def tag(self) -> str:
        return f"{STAGE_REPOSITORY}:{self.name}-{self.digest[:20]}"

    @property
    def arguments(self) -> dict[str, str]:
        return {name: image if isinstance(image, str) else image.tag for name, image in self.images.items()}

    @property
    def dependencies(self) -> list["Step"]:
        return [image for image in self.images.values() if isinstance(image, Step)]

    @property
    def stages(self) -> list["Step"]:
        """The steps that make this image's layers, from the bottom up."""
        return [stage for step in self.build_order() if isinstance(stage := step.images.get("STAGE"), Step)]

    @property
    def downloads(self) -> list[Entry]:
        found: list[Entry] = []
        for file in self.files.values():
            if not isinstance(file, bytes):
                found += file.sources if isinstance(file, GeneratedFile) else [file]
        return found

    def build_order(self, skip: Callable[["Step"], bool] = lambda step: False) -> list["Step"]:
        """This step and its dependencies, in build order. Skipping a step also skips what only it needs."""
        ordered: dict[Step, bool] = {}

        def visit(step: Step) -> None:
            if step not in ordered:
                wanted = not skip(step)
                for dependency in step.dependencies if wanted else ():
                    visit(dependency)
                ordered[step] = wanted

        visit(self)
        return [step for step, wanted in ordered.items() if wanted]


def _file_digest(file: ContextFile) -> object:
    if isinstance(file, bytes):
        return sha256_bytes(file)
    if isinstance(file, GeneratedFile):
        return [file.name, sorted(source.sha256 for source in file.sources)]
    return file.sha256


def context_files(step: Step, store: Store, scratch: Path) -> Files:
    files: Files = {"Dockerfile": step.dockerfile.encode()}
    for number, (name, file) in enumerate(step.files.items()):
        if isinstance(file, GeneratedFile):
            file.write(store, scratch / str(number))
            files[name] = scratch / str(number)
        else:
            files[name] = file if isinstance(file, bytes) else store.verified(file)
    return files


def size_of(content: bytes | Path) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def tar_stream(files: Files) -> Iterator[bytes]:
    """A tar archive, with no copy of it on the disk or in memory."""
    for name, content in files.items():
        header = tarfile.TarInfo(name)
        header.size, header.mtime = size_of(content), EPOCH
        chunks = [content] if isinstance(content, bytes) else _chunks(content)
        # An empty chunk would end an HTTP body.
        yield from filter(None, chain([header.tobuf()], chunks, [bytes(-header.size % tarfile.BLOCKSIZE)]))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def _plain_tag(image: str) -> str:
    """`docker build` gives different layers for the same files, so its stages get different tags."""
    return f"{image}-plain" if image.startswith(f"{STAGE_REPOSITORY}:") else image


def write_contexts(last: Step, tag: str, store: Store, to: Path) -> Path:
    """Write one folder per step, and return the script that builds them in order."""
    if to.exists() and any(to.iterdir()):
        raise InputError(f"{to} is not empty.", "remove it, or name another folder.")
    script = ["#!/bin/sh", "set -eux", 'cd "$(dirname "$0")"']
    for number, step in enumerate(last.build_order(), 1):
        folder = f"{number:02}-{step.name}"
        with store.scratch() as scratch:
            write_files(context_files(step, store, scratch), to / folder)
        arguments = [f"--build-arg={name}={_plain_tag(value)}" for name, value in step.arguments.items()]
        name = tag if step is last else _plain_tag(step.tag)
        script.append(shlex.join(["docker", "build", "--network=none", f"--tag={name}", *arguments, folder]))
    # Children first, so that each removal frees its space.
    script.append(shlex.join(["docker", "rmi", *(_plain_tag(step.tag) for step in reversed(last.build_order()[:-1]))]))
    (to / "build.sh").write_text("\n".join(script) + "\n")
    (to / "build.sh").chmod(0o755)
    return to / "build.sh"


def seed_tar(debs: Iterable[Deb]) -> GeneratedFile:
    """The files of the essential packages: enough of a system for dpkg to install them properly."""
    sources = tuple(sorted((deb for deb in debs if deb.seed), key=lambda deb: deb.name))

    def merged(name: str) -> str:
        name = PurePosixPath(name).as_posix()
        return f"usr/{name}" if name.split("/")[0] in _MERGED_INTO_USR else name

    def write(store: Store, to: Path) -> None:
        with tarfile.open(to, "w") as archive:
            written = {"."}
            for deb in sources:
                with DebFile(store.verified(deb)) as package:
                    files = package.data.tgz()
                    for member in files:
                        is_merging_link = member.issym() and member.name.removeprefix("./") in _MERGED_INTO_USR
                        if is_merging_link or merged(member.name) in written:
                            continue
                        content = files.extractfile(member) if member.isfile() else None
                        member.name = merged(member.name)
                        member.linkname = merged(member.linkname) if member.islnk() else member.linkname
                        written.add(merged(member.name))
                        archive.addfile(member, content)
            for name in (name for name in _MERGED_INTO_USR if f"usr/{name}" in written):
                link = tarfile.TarInfo(name)
                link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
                archive.addfile(link)

    return GeneratedFile("seed", sources, write)


def micromamba_binary(packages: Iterable[CondaPackage]) -> GeneratedFile:
    package = next(package for package in packages if package.name == "micromamba")
    return GeneratedFile("micromamba", (package,), partial(conda.extract_program, package))


def ca_bundle(packages: Iterable[CondaPackage], own: bytes) -> GeneratedFile:
    """The public certificate authorities, and then the user's."""
    package = next(package for package in packages if package.name == "ca-certificates")

    def write(store: Store, to: Path) -> None:
        conda.extract_file(package, "ssl/cacert.pem", store, to)
        to.write_bytes(to.read_bytes() + b"\n" + own)

    return GeneratedFile(f"ca-bundle-{sha256_bytes(own)}", (package,), write)


def uv_binary(wheels: Iterable[Wheel]) -> GeneratedFile:
    wheel = next(wheel for wheel in wheels if wheel.name == "uv")

    def write(store: Store, to: Path) -> None:
        with zipfile.ZipFile(store.verified(wheel)) as archive:
            to.write_bytes(archive.read(f"uv-{wheel.version}.data/scripts/uv"))

    return GeneratedFile("uv", (wheel,), write)


def runtime_wheel(source: Path) -> tuple[str, bytes]:
    """The runtime's wheel, by file name: the same bytes from any checkout of the same source."""
    with tempfile.TemporaryDirectory() as folder:
        # Copying drops the checkout's file modes, timestamps and editor backups.
        files = {f"kiln/{name}": data for name, data in source_files(source / "kiln").items()}
        write_files({"pyproject.toml": source / "pyproject.toml", **files}, Path(folder))
        built = io.BytesIO()
        builder = WheelBuilder.from_ini_path(Path(folder, "pyproject.toml"), built)
        builder.source_time_stamp = (2024, 1, 1, 0, 0, 0)
        builder.build()
    return builder.wheel_filename, built.getvalue()
