"""Context files that are generated on the host, because the build has no tools to generate them yet."""

import io
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from debian.debfile import DebFile
from flit_core.wheel import WheelBuilder

from torchkiln.clients import conda
from torchkiln.clients.store import Store
from torchkiln.files import source_files
from torchkiln.image.context import verified
from torchkiln.image.step import Derived
from torchkiln.lock.entries import CondaPackage, Deb, Wheel

_MERGED_INTO_USR = ("bin", "sbin", "lib", "lib64")


def seed(debs: Iterable[Deb]) -> Derived:
    """The files of the essential packages: enough of a system for dpkg to install them properly."""
    sources = tuple(sorted((deb for deb in debs if deb.seed), key=lambda deb: deb.name))

    def merged(name: str) -> str:
        name = PurePosixPath(name).as_posix()
        return f"usr/{name}" if name.split("/")[0] in _MERGED_INTO_USR else name

    def write(store: Store, to: Path) -> None:
        with tarfile.open(to, "w") as archive:
            written = {"."}
            for deb in sources:
                with DebFile(verified(store, deb)) as package:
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

    return Derived("seed", sources, write)


def micromamba(packages: Iterable[CondaPackage]) -> Derived:
    package = next(package for package in packages if package.name == "micromamba")

    def write(store: Store, to: Path) -> None:
        conda.copy_program(verified(store, package), package.filename, "micromamba", to)

    return Derived("micromamba", (package,), write)


def uv(wheels: Iterable[Wheel]) -> Derived:
    wheel = next(wheel for wheel in wheels if wheel.name == "uv")

    def write(store: Store, to: Path) -> None:
        with zipfile.ZipFile(verified(store, wheel)) as archive:
            to.write_bytes(archive.read(f"uv-{wheel.version}.data/scripts/uv"))

    return Derived("uv", (wheel,), write)


def runtime_wheel(source: Path) -> tuple[str, bytes]:
    """The runtime's wheel, by file name: the same bytes from any checkout of the same source."""
    with tempfile.TemporaryDirectory() as folder:
        # Copying drops the checkout's file modes, timestamps and editor backups.
        shutil.copyfile(source / "pyproject.toml", Path(folder, "pyproject.toml"))
        for name, data in source_files(source / "kiln").items():
            Path(folder, "kiln", name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, "kiln", name).write_bytes(data)
        built = io.BytesIO()
        builder = WheelBuilder.from_ini_path(Path(folder, "pyproject.toml"), built)
        builder.source_time_stamp = (2024, 1, 1, 0, 0, 0)
        builder.build()
    return builder.wheel_filename, built.getvalue()
