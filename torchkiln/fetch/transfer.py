"""Getting locked files into the store from whichever mirror has them."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, TypeVar

from torchkiln import progress
from torchkiln.clients.process import ClientFailure
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError
from torchkiln.lock.entries import Entry
from torchkiln.lock.file import E

Place = TypeVar("Place")
_PARALLEL_DOWNLOADS = 4
# Whole phrases, so that a package name such as ca-certificates does not match.
_UNTRUSTED = r"certificate[ _]verif|peer certificate|certificate is not trusted|self.signed certificate|local issuer"


class Fault(Enum):
    """In the order in which a client's output is searched."""

    WRONG_HASH = r"DO NOT MATCH THE HASHES|Hash Sum mismatch|has the SHA-256|File has unexpected size"
    UNREACHABLE = (
        r"(?i)connection refused|NewConnectionError|could not (connect|resolve)|unable to connect|failure resolving"
        rf"|name ?resolution|dns error|ConnectTimeout|error sending request|{_UNTRUSTED}"
    )
    NOT_FOUND = r"\b(404|410)\b|No matching distribution|File not found"
    OTHER = r""

    @classmethod
    def of(cls, failure: ClientFailure) -> "Fault":
        return next(fault for fault in cls if re.search(fault.value, failure.output))


class DownloadError(BuilderError):
    def __init__(self, entry: Entry, fault: Fault, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.entry, self.fault = entry, fault


@dataclass
class Transfer(Generic[E, Place]):
    store: Store
    places: Sequence[Place]
    download: Callable[[Sequence[E], Place], None]
    """Puts what it can get into the store, and raises ClientFailure for the rest."""
    _down: dict[Place, ClientFailure] = field(default_factory=dict)

    def run(self, batches: Sequence[Sequence[E]]) -> None:
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            try:
                for result in [pool.submit(self._fetch, batch) for batch in batches]:
                    result.result()
            finally:
                pool.shutdown(cancel_futures=True)

    def _fetch(self, batch: Sequence[E]) -> None:
        failures: dict[Place, ClientFailure] = {}
        for place in self.places:
            if place in self._down:
                failures[place] = self._down[place]
                continue
            try:
                return self.download(self._missing(batch), place)
            except ClientFailure as failure:
                failures[place] = failure
                if Fault.of(failure) is Fault.UNREACHABLE:
                    self._down[place] = failure
                if place != self.places[-1]:
                    progress.warn(f"{_name(place)} failed ({_reason(failure)}); trying the next mirror.")
        if len(batch) == 1:
            raise _explain(batch[0], failures)
        # Retry one by one: a single bad file fails a batch, and each mirror may lack a different one.
        for entry in self._missing(batch):
            self._fetch([entry])
        return None

    def _missing(self, batch: Sequence[E]) -> list[E]:
        return [entry for entry in batch if not self.store.has(entry.sha256)]


def _name(place: object) -> str:
    return str(place or "the default URL")


def _reason(failure: ClientFailure) -> str:
    match Fault.of(failure):
        case Fault.WRONG_HASH:
            return "it served a file with a different hash"
        case Fault.UNREACHABLE:
            untrusted = re.search(_UNTRUSTED, failure.output, re.IGNORECASE)
            return "its certificate is not trusted" if untrusted else "it cannot be reached"
        case Fault.NOT_FOUND:
            return "it does not have the file"
        case Fault.OTHER:
            return failure.tail(1)


def _explain(entry: E, failures: dict[Place, ClientFailure]) -> BuilderError:
    tried = "\n".join(f"  {_name(place)}: {_reason(failure)}" for place, failure in failures.items())
    faults = {Fault.of(failure) for failure in failures.values()}
    if Fault.WRONG_HASH in faults:
        return DownloadError(
            entry,
            Fault.WRONG_HASH,
            f"{entry.filename} does not have its locked hash, sha256:{entry.sha256}; it was deleted.\n{tried}",
            "use another --mirror. If every mirror does this, check the lock's git history before you lock again.",
        )
    if Fault.NOT_FOUND in faults:
        return DownloadError(
            entry,
            Fault.NOT_FOUND,
            f"{entry.filename} is unavailable.\n{tried}",
            f"use another --mirror, or update the lock with `torchkiln lock --upgrade-package {entry.name}`.",
        )
    return DownloadError(
        entry,
        Fault.UNREACHABLE,
        f"cannot download {entry.filename}.\n{tried}",
        "check the network, or use --mirror (aliyun, tsinghua). Finished downloads are kept.",
    )
