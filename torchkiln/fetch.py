"""Downloading locked files into the store. Mirrors, proxies and credentials are used here, and never reach a build."""

import re
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

from torchkiln import progress
from torchkiln.clients import apt, conda
from torchkiln.clients.process import ClientError
from torchkiln.clients.pypi import ExtraSources, Indexes, indexes_for, pip_download
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, MachineError
from torchkiln.files import atomic_write, require_space
from torchkiln.lock.locker import Locker, archive_url, resolve_debs
from torchkiln.lock.requests import ImageLocks, system_request, tool_request
from torchkiln.lockfile import CondaPackage, Deb, E, Entry, Lock, Wheel, read_lock, write_lock
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.model import BASE_FLAVOR, Cell
from torchkiln.matrix.project import BUILT_IN_ROOT, Project, host_platform

TOOLS_FOLDER = "tools"
_PARALLEL_DOWNLOADS = 4
# pip discards all downloads of a run that fails, so batches are small.
_BATCH_BYTES, _BATCH_FILES = 30_000_000, 40
# Whole phrases, so that a package name such as ca-certificates does not match.
_UNTRUSTED = r"certificate[ _]verif|peer certificate|certificate is not trusted|self.signed certificate|local issuer"


class FailureKind(Enum):
    """In the order in which a client's output is searched."""

    WRONG_HASH = r"DO NOT MATCH THE HASHES|Hash Sum mismatch|has the SHA-256|File has unexpected size"
    UNREACHABLE = (
        r"(?i)connection refused|NewConnectionError|could not (connect|resolve)|unable to connect|failure resolving"
        rf"|name ?resolution|dns error|ConnectTimeout|error sending request|{_UNTRUSTED}"
    )
    NOT_FOUND = r"\b(404|410)\b|No matching distribution|File not found"
    OTHER = r""

    @classmethod
    def of(cls, failure: ClientError) -> "FailureKind":
        return next(kind for kind in cls if re.search(kind.value, failure.output))


class DownloadError(BuilderError):
    """No mirror gave the file."""

    def __init__(self, entry: Entry, failures: Mapping[Any, ClientError]) -> None:
        self.entry, kinds = entry, set(map(FailureKind.of, failures.values()))
        if FailureKind.WRONG_HASH in kinds:
            self.kind = FailureKind.WRONG_HASH
            cause = f"{entry.filename} does not have its locked hash, sha256:{entry.sha256}; it was deleted."
            fix = "use another --mirror. If every mirror does this, check the lock's git history before you lock again."
        elif FailureKind.NOT_FOUND in kinds:
            self.kind, cause = FailureKind.NOT_FOUND, f"{entry.filename} is unavailable."
            fix = f"use another --mirror, or update the lock with `torchkiln lock --upgrade-package {entry.name}`."
        else:
            self.kind, cause = FailureKind.UNREACHABLE, f"cannot download {entry.filename}."
            fix = "check the network, or use --mirror (aliyun, tsinghua). Finished downloads are kept."
        tried = (f"\n  {source or 'the default URL'}: {_reason(failure)}" for source, failure in failures.items())
        super().__init__(cause + "".join(tried), fix)


def _reason(failure: ClientError) -> str:
    match FailureKind.of(failure):
        case FailureKind.WRONG_HASH:
            return "it served a file with a different hash"
        case FailureKind.UNREACHABLE:
            untrusted = re.search(_UNTRUSTED, failure.output, re.IGNORECASE)
            return "its certificate is not trusted" if untrusted else "it cannot be reached"
        case FailureKind.NOT_FOUND:
            return "it does not have the file"
        case FailureKind.OTHER:
            return failure.tail(1)


@dataclass
class Fetcher:
    store: Store
    mirrors: Mirrors
    cell: Cell
    base: str | None = None
    sources: ExtraSources = field(default_factory=ExtraSources)

    def missing(self, entries: Iterable[E]) -> list[E]:
        return [entry for entry in dict.fromkeys(entries) if not self.store.has(entry.sha256)]

    def fetch(self, entries: Iterable[Entry]) -> None:
        with self.store.download_lock():
            if not (missing := self.missing(entries)):
                return
            total = sum(entry.size for entry in missing)
            require_space({self.store.root: total}, "the downloads")
            with progress.task(f"download {len(missing)} files, {progress.size(total)}", total) as self._advance:
                debs = [entry for entry in missing if isinstance(entry, Deb)]
                for archive in dict.fromkeys(deb.archive for deb in debs):
                    urls = [archive_url(archive, named, self.base) for named in self.mirrors.addresses(archive)]
                    batch = [deb for deb in debs if deb.archive == archive]
                    self._download([batch], urls + self.mirrors.snapshots(), self._apt)
                if packages := [[entry] for entry in missing if isinstance(entry, CondaPackage)]:
                    self._download(packages, self.mirrors.addresses("conda"), self._conda)
                if wheels := [entry for entry in missing if isinstance(entry, Wheel)]:
                    self._download(_batches(wheels), indexes_for(self.mirrors, self.sources, self.cell), self._pip)

    def _download(self, batches: list[list[E]], sources: Sequence[Any], client: Callable[[list[E], Any], None]) -> None:
        """Try each source in turn. `client` puts what it can into the store, and raises ClientError for the rest."""
        unreachable: dict[Any, ClientError] = {}

        def download(batch: list[E]) -> None:
            failures = {}
            for source in sources:
                if source in unreachable:
                    failures[source] = unreachable[source]
                    continue
                try:
                    client(self.missing(batch), source)
                    return
                except ClientError as failure:
                    failures[source] = failure
                    if FailureKind.of(failure) is FailureKind.UNREACHABLE:
                        unreachable[source] = failure
                    if source != sources[-1]:
                        name = source or "the default URL"
                        progress.warn(f"{name} failed ({_reason(failure)}); trying the next mirror.")
            if len(batch) == 1:
                raise DownloadError(batch[0], failures)
            # Retry one by one: a single bad file fails a batch, and each mirror may lack a different one.
            for entry in self.missing(batch):
                download([entry])

        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(download, batches))  # a failure cancels the batches that have not started

    def _apt(self, batch: list[Deb], url: str) -> None:
        folder = self.store.folder("partial")
        try:
            apt.download(url, batch, folder)
        finally:
            for deb in batch:
                file = folder / deb.sha256
                if file.exists() and file.stat().st_size >= deb.size and self.store.add(file, deb.sha256) == deb.sha256:
                    self._advance(deb.size)
            for refused in folder.glob("*.FAILED"):
                refused.unlink()

    def _conda(self, batch: list[CondaPackage], url: str | None) -> None:
        for package in batch:
            with self.store.scratch() as folder:
                conda.download(package.path, url, folder / package.filename)
                if (sha256 := self.store.add(folder / package.filename, package.sha256)) != package.sha256:
                    raise ClientError(f"{package.filename} has the SHA-256 {sha256}")
            self._advance(package.size)

    def _pip(self, batch: list[Wheel], indexes: Indexes) -> None:
        with self.store.scratch() as folder:
            pip_download(batch, self.cell.python, indexes, folder, self._advance)
            for file in folder.glob("*.whl"):
                self.store.add(file)


def _batches(wheels: list[Wheel]) -> list[list[Wheel]]:
    """Large wheels alone and first; small ones together, since starting pip takes longer than downloading one."""
    batches: list[list[Wheel]] = []
    # One run of pip can hold one version of a package.
    for wheel in sorted(wheels, key=lambda wheel: -wheel.size):
        last = batches[-1] if batches else []
        has_room = len(last) < _BATCH_FILES and sum(each.size for each in (*last, wheel)) < _BATCH_BYTES
        if last and has_room and all(other.name != wheel.name for other in last):
            last.append(wheel)
        else:
            batches.append([wheel])
    return batches


def off_lock_path(lock: Lock[Deb], store: Store) -> Path:
    """Where the substitute for `lock` is kept, so that a build after an off-lock `fetch` needs no network."""
    return store.root / "off-lock" / f"{lock.digest}.txt"


def with_current_debs(
    project: Project, locks: ImageLocks, error: DownloadError, mirrors: Mirrors, store: Store
) -> ImageLocks:
    """The locks with current system packages. Re-raises `error` unless it is about a dropped system package."""
    known_gone = error.kind is FailureKind.UNREACHABLE and off_lock_path(locks.flavor_system, store).exists()
    if not isinstance(error.entry, Deb) or not (error.kind is FailureKind.NOT_FOUND or known_gone):
        raise error
    progress.warn(
        f"{error.cause}\nUsing newer system packages instead, and labeling the image as off-lock.\n"
        f"To make it reproducible again, run `torchkiln lock --upgrade-package {error.entry.name}`."
    )

    def current(lock: Lock[Deb], flavor: str, below: Lock[Deb] | None = None) -> Lock[Deb]:
        if not known_gone:
            request = system_request(project, flavor, locks.platform, below)
            write_lock(off_lock_path(lock, store), resolve_debs(request, mirrors, store))
        return read_lock(off_lock_path(lock, store), Deb)

    system = current(locks.system, BASE_FLAVOR)
    flavor_system = system if locks.flavor == BASE_FLAVOR else current(locks.flavor_system, locks.flavor, system)
    return replace(locks, system=system, flavor_system=flavor_system)


def fetch_tool(name: str, project: Project, mirrors: Mirrors, store: Store) -> CondaPackage:
    """Download the tool's package, as pinned by the project's lock or else by the built-in one."""
    own, shipped = (
        tool_request(each, name, host_platform()) for each in (project, replace(project, root=BUILT_IN_ROOT))
    )
    lock = Locker(mirrors, store).read_or_create(shipped if shipped.path.exists() and not own.path.exists() else own)
    found = next(entry for entry in lock.entries if entry.name == name)
    Fetcher(store, mirrors, project.matrix.cell()).fetch([found])
    return found


def tool_path(name: str, project: Project, mirrors: Mirrors, store: Store) -> Path:
    if sys.platform != "linux":
        if found := shutil.which(name):
            return Path(found)
        raise MachineError(f"`{name}` is not on PATH, and the locked one is for Linux.", f"install {name}.")
    locked = fetch_tool(name, project, mirrors, store)
    path = store.folder(TOOLS_FOLDER) / f"{name}-{locked.sha256}"
    if not path.exists():
        with atomic_write(path) as program:
            conda.extract_program(locked, store, program)
    return path
