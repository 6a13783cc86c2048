"""conda-forge, through py-rattler."""

import asyncio
import re
import sys
import tarfile
import threading
import time
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

import rattler
from rattler import package_streaming

from torchkiln.clients.process import ClientError
from torchkiln.clients.store import Store
from torchkiln.errors import raise_if_disk_full
from torchkiln.files import tar_member
from torchkiln.lockfile import CondaPackage
from torchkiln.matrix.model import Platform

Result = TypeVar("Result")
SUBDIRS: dict[Platform, rattler.platform.SubdirLiteral] = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
# The oldest glibc of any supported base image, so that one Python lock serves them all.
_GLIBC = "2.28"


def _run(work: Coroutine[Any, Any, Result]) -> Result:
    try:
        return asyncio.run(work)
    finally:
        # The rattler thread that delivered the result may still run Python code, which would abort an exit.
        for _ in range(200):
            if set(sys._current_frames()) <= {thread.ident for thread in threading.enumerate()}:
                break
            time.sleep(0.005)


def _channel(address: str | None) -> rattler.Channel:
    return rattler.Channel(address or "conda-forge")


def solve(specs: Sequence[str], platform: Platform, address: str | None, store: Store) -> list[rattler.RepoDataRecord]:
    machine = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in (("__glibc", _GLIBC), ("__unix", "0"), ("__linux", "4.18"))
    ]
    platforms: list[rattler.platform.SubdirLiteral] = [SUBDIRS[platform], "noarch"]
    try:
        return _run(rattler.solve([_channel(address)], specs, _gateway(store), platforms, virtual_packages=machine))
    except Exception as error:  # its exceptions share no base class
        raise ClientError(str(error)) from None


def native_packages(names: Sequence[str], platform: Platform, address: str | None, store: Store) -> set[str]:
    """Those that the channel has, and that do not depend on Python."""
    platforms: list[rattler.platform.SubdirLiteral] = [SUBDIRS[platform], "noarch"]
    try:
        found = _run(_gateway(store).query([_channel(address)], platforms, names, recursive=False))
    except Exception as error:
        raise ClientError(str(error)) from None
    records = sorted((record for part in found for record in part), key=lambda record: record.version)
    newest = {record.name.normalized: record for record in records}
    return {name for name, each in newest.items() if not any(re.match(r"python\b|py-", on) for on in each.depends)}


def _gateway(store: Store) -> rattler.Gateway:
    return rattler.Gateway(cache_dir=store.folder("conda"), client=rattler.Client.default_client())


def install(records: list[rattler.RepoDataRecord], prefix: Path, store: Store) -> None:
    _run(rattler.install(records, prefix, cache_dir=store.folder("conda") / "pkgs", show_progress=False))


def address_of(address: str | None) -> str:
    return (address or _channel(None).base_url).rstrip("/")


def download(path: str, address: str | None, to: Path) -> None:
    url = f"{address_of(address)}/{path}"
    try:
        _run(package_streaming.download_to_path(rattler.Client.default_client(), url, to))
    except Exception as error:
        raise_if_disk_full(str(error), f"writing {to}")
        raise ClientError(str(error)) from None


def extract_program(package: CondaPackage, store: Store, to: Path) -> None:
    """Extract the self-contained program that has the package's name."""
    extract_file(package, f"bin/{package.name}", store, to)
    to.chmod(0o755)


def extract_file(package: CondaPackage, name: str, store: Store, to: Path) -> None:
    if package.filename.endswith(".tar.bz2"):
        with tarfile.open(store.verified(package)) as archive:
            to.write_bytes(tar_member(archive, name).read())
        return
    with store.scratch() as folder:
        # The extractor goes by the file's name.
        (folder / package.filename).symlink_to(store.verified(package))
        package_streaming.extract(folder / package.filename, folder / "files")
        (folder / "files" / name).replace(to)
