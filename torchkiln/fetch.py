"""Downloading locked files into the store. Mirrors, proxies and credentials are used here, and never reach a build."""

import itertools
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from torchkiln import progress
from torchkiln.clients import apt, conda
from torchkiln.clients.process import ClientError
from torchkiln.clients.pypi import ExtraSources, Indexes, indexes_for, pip_download
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, MachineError
from torchkiln.files import require_space
from torchkiln.lock.file import CondaPackage, Deb, E, Entry, Lock, Wheel, read_lock, write_lock
from torchkiln.lock.locker import Locker, archive_url, resolve_debs
from torchkiln.lock.requests import ImageLocks, system_request, tool_request
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.model import BASE_FLAVOR, Cell
from torchkiln.matrix.project import BUILT_IN_ROOT, Project, host_platform

Source = TypeVar("Source")
_PARALLEL_DOWNLOADS = 4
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
        return next(fault for fault in cls if re.search(fault.value, failure.output))


class DownloadError(BuilderError):
    def __init__(self, entry: Entry, fault: FailureKind, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.entry, self.fault = entry, fault


@dataclass
class Transfer(Generic[E, Source]):
    store: Store
    places: Sequence[Source]
    download: Callable[[Sequence[E], Source], None]
    """Puts what it can get into the store, and raises ClientFailure for the rest."""
    _down: dict[Source, ClientError] = field(default_factory=dict)

    def run(self, batches: Sequence[Sequence[E]]) -> None:
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            try:
                for result in [pool.submit(self._fetch, batch) for batch in batches]:
                    result.result()
            finally:
                pool.shutdown(cancel_futures=True)

    def _fetch(self, batch: Sequence[E]) -> None:
        failures: dict[Source, ClientError] = {}
        for place in self.places:
            if place in self._down:
                failures[place] = self._down[place]
                continue
            try:
                return self.download(self._missing(batch), place)
            except ClientError as failure:
                failures[place] = failure
                if FailureKind.of(failure) is FailureKind.UNREACHABLE:
                    self._down[place] = failure
                if place != self.places[-1]:
                    progress.warn(f"{_source_name(place)} failed ({_reason(failure)}); trying the next mirror.")
        if len(batch) == 1:
            raise _explain(batch[0], failures)
        # Retry one by one: a single bad file fails a batch, and each mirror may lack a different one.
        for entry in self._missing(batch):
            self._fetch([entry])
        return None

    def _missing(self, batch: Sequence[E]) -> list[E]:
        return [entry for entry in batch if not self.store.has(entry.sha256)]


def _source_name(place: object) -> str:
    return str(place or "the default URL")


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


def _explain(entry: E, failures: dict[Source, ClientError]) -> BuilderError:
    tried = "\n".join(f"  {_source_name(place)}: {_reason(failure)}" for place, failure in failures.items())
    faults = {FailureKind.of(failure) for failure in failures.values()}
    if FailureKind.WRONG_HASH in faults:
        return DownloadError(
            entry,
            FailureKind.WRONG_HASH,
            f"{entry.filename} does not have its locked hash, sha256:{entry.sha256}; it was deleted.\n{tried}",
            "use another --mirror. If every mirror does this, check the lock's git history before you lock again.",
        )
    if FailureKind.NOT_FOUND in faults:
        return DownloadError(
            entry,
            FailureKind.NOT_FOUND,
            f"{entry.filename} is unavailable.\n{tried}",
            f"use another --mirror, or update the lock with `torchkiln lock --upgrade-package {entry.name}`.",
        )
    return DownloadError(
        entry,
        FailureKind.UNREACHABLE,
        f"cannot download {entry.filename}.\n{tried}",
        "check the network, or use --mirror (aliyun, tsinghua). Finished downloads are kept.",
    )


# pip discards all downloads of a run that fails, so batches are small.
_BATCH_BYTES = 30_000_000
_BATCH_FILES = 40

OnBytes = Callable[[int], None]


@dataclass
class Fetcher:
    store: Store
    mirrors: Mirrors
    cell: Cell
    base: str | None = None
    sources: ExtraSources = field(default_factory=ExtraSources)

    def missing(self, entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in dict.fromkeys(entries) if not self.store.has(entry.sha256)]

    def fetch(self, entries: Iterable[Entry]) -> None:
        with self.store.downloading():
            missing = self.missing(entries)
            if not missing:
                return
            total = sum(entry.size for entry in missing)
            require_space({self.store.root: total}, "the downloads")
            with progress.task(f"download {len(missing)} files, {progress.size(total)}", total) as show:
                count = _counter(show)
                self._debs([entry for entry in missing if isinstance(entry, Deb)], count)
                packages = [[entry] for entry in missing if isinstance(entry, CondaPackage)]
                if packages:
                    Transfer(self.store, self.mirrors.addresses("conda"), partial(self._conda, count)).run(packages)
                if wheels := [entry for entry in missing if isinstance(entry, Wheel)]:
                    places = indexes_for(self.mirrors, self.sources, self.cell)
                    Transfer(self.store, places, partial(self._wheels, count)).run(_batches(wheels))

    def _debs(self, entries: list[Deb], count: OnBytes) -> None:
        for archive in dict.fromkeys(entry.archive for entry in entries):
            places = [archive_url(archive, named, self.base) for named in self.mirrors.addresses(archive)]
            transfer = Transfer(self.store, places + self.mirrors.snapshots(), partial(self._apt, count))
            transfer.run([[entry for entry in entries if entry.archive == archive]])

    def _apt(self, count: OnBytes, batch: Sequence[Deb], address: str) -> None:
        folder = self.store.folder("partial")
        try:
            apt.download(address, [(entry.path, entry.sha256) for entry in batch], folder)
        finally:
            for entry in batch:
                file = folder / entry.sha256
                if file.exists() and file.stat().st_size >= entry.size:
                    count(entry.size * (self.store.add(file, entry.sha256) == entry.sha256))
            for refused in folder.glob("*.FAILED"):
                refused.unlink()

    def _conda(self, count: OnBytes, batch: Sequence[CondaPackage], address: str | None) -> None:
        for entry in batch:
            with self.store.scratch() as folder:
                conda.download(entry.path, address, folder / entry.filename)
                if (sha256 := self.store.add(folder / entry.filename, entry.sha256)) != entry.sha256:
                    raise ClientError(f"{entry.filename} has the SHA-256 {sha256}")
            count(entry.size)

    def _wheels(self, count: OnBytes, batch: Sequence[Wheel], indexes: Indexes) -> None:
        with self.store.scratch() as folder:
            wanted = [(wheel.filename, wheel.sha256) for wheel in batch]
            pip_download(wanted, python=self.cell.python, indexes=indexes, folder=folder, on_bytes=count)
            for file in folder.glob("*.whl"):
                self.store.add(file)


def _counter(show: Callable[[int], None]) -> OnBytes:
    guard, done = threading.Lock(), 0

    def count(more: int) -> None:
        nonlocal done
        with guard:
            done += more
            show(done)

    return count


def _batches(wheels: list[Wheel]) -> list[list[Wheel]]:
    """Large wheels alone and first; small ones together, since starting pip takes longer than downloading one."""
    batches: list[list[Wheel]] = []
    # One run of pip can hold one version of a package.
    for wheel in sorted(wheels, key=lambda wheel: -wheel.size):
        last = batches[-1] if batches else []
        has_room = len(last) < _BATCH_FILES and sum(w.size for w in itertools.chain(last, [wheel])) < _BATCH_BYTES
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
    known_gone = error.fault is FailureKind.UNREACHABLE and off_lock_path(locks.flavor_system, store).exists()
    if not isinstance(error.entry, Deb) or not (error.fault is FailureKind.NOT_FOUND or known_gone):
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
    whole = system if locks.flavor == BASE_FLAVOR else current(locks.flavor_system, locks.flavor, system)
    return replace(locks, system=system, flavor_system=whole)


TOOLS_FOLDER = "tools"


def fetch_tool(name: str, project: Project, mirrors: Mirrors, store: Store) -> CondaPackage:
    """Download the tool's package, as pinned by the project's lock or else by the built-in one."""
    own, shipped = (
        tool_request(each, name, host_platform()) for each in (project, replace(project, root=BUILT_IN_ROOT))
    )
    lock = Locker(mirrors, store).fill_in(shipped if shipped.path.exists() and not own.path.exists() else own)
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
        with store.scratch() as folder:
            conda.copy_program(store.verified(locked.sha256, locked.filename), locked.filename, name, folder / name)
            (folder / name).replace(path)
    return path
