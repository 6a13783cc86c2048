"""Downloading into the store. Mirrors, proxies and credentials are used here, and never reach a build."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torchkiln import progress
from torchkiln.clients import apt, conda, pip
from torchkiln.clients.indexes import ExtraSources, Indexes, indexes_for
from torchkiln.clients.process import ClientFailure
from torchkiln.clients.store import Store
from torchkiln.fetch.space import require_space
from torchkiln.fetch.transfer import Transfer
from torchkiln.lock import debs
from torchkiln.lock.entries import CondaPackage, Deb, Entry, Wheel
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.model import Cell

# pip discards all downloads of a run that fails, so batches are small.
_BATCH_BYTES = 30_000_000
_BATCH_FILES = 40

Count = Callable[[int], None]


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

    def _debs(self, entries: list[Deb], count: Count) -> None:
        for archive in dict.fromkeys(entry.archive for entry in entries):
            places = [debs.address(archive, named, self.base) for named in self.mirrors.addresses(archive)]
            transfer = Transfer(self.store, places + self.mirrors.snapshots(), partial(self._apt, count))
            transfer.run([[entry for entry in entries if entry.archive == archive]])

    def _apt(self, count: Count, batch: Sequence[Deb], address: str) -> None:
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

    def _conda(self, count: Count, batch: Sequence[CondaPackage], address: str | None) -> None:
        for entry in batch:
            with self.store.scratch() as folder:
                conda.download(entry.path, address, folder / entry.filename)
                if (sha256 := self.store.add(folder / entry.filename, entry.sha256)) != entry.sha256:
                    raise ClientFailure(f"{entry.filename} has the SHA-256 {sha256}")
            count(entry.size)

    def _wheels(self, count: Count, batch: Sequence[Wheel], indexes: Indexes) -> None:
        with self.store.scratch() as folder:
            wanted = [(wheel.filename, wheel.sha256) for wheel in batch]
            pip.download(wanted, python=self.cell.python, indexes=indexes, folder=folder, on_bytes=count)
            for file in folder.glob("*.whl"):
                self.store.add(file)


def _counter(show: Callable[[int], None]) -> Count:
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
