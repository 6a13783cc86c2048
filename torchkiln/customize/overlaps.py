"""Two wheels that install the same file, such as NCCL for two versions of CUDA: the later would overwrite the other."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx2

from torchkiln import progress
from torchkiln.clients.process import ClientError, try_mirrors
from torchkiln.clients.pypi import Indexes, Target, compatible_files, indexes_for, list_wheels, session_for
from torchkiln.clients.wheel_files import open_wheel
from torchkiln.errors import InputError
from torchkiln.fetch import Fetcher
from torchkiln.files import write_text
from torchkiln.lockfile import Wheel

LISTINGS_FOLDER = "listings"
_PARALLEL_READS = 16
_CODE = re.compile(r"\.(py|so[.\d]*)$")
_STRAY = re.compile(r"(tests?|docs?|examples?|scripts?|benchmarks?)/")
"""These may outnumber a small package's own files."""
_NAMESPACE_BYTES = 1500
"""Packages that share a namespace each bring a short __init__.py."""

Listing = dict[str, int]
"""The checksum of each module and library, by path."""


def overwritten_wheels(
    wheels: Sequence[Wheel],
    *,
    fixed: Collection[Wheel],
    of_the_cell: Collection[Wheel],
    named: Collection[str],
    fetcher: Fetcher,
    target: Target,
) -> dict[Wheel, Wheel]:
    """The wheels to leave out, each with the one that provides its files. `named` are those that the user asks for."""
    if set(wheels) <= set(of_the_cell):
        return {}
    listings = _listings(wheels, fetcher, target)
    # Beside their package, many wheels hold a build script or tests by mistake, which nothing imports.
    tops = {wheel: Counter(path.partition("/")[0] for path in listing) for wheel, listing in listings.items()}
    main = {wheel: max(counts, key=counts.__getitem__, default="") for wheel, counts in tops.items()}
    owners: dict[str, Wheel] = {}
    dropped: dict[Wheel, Wheel] = {}
    # Of two builds of one library, the larger has more in it: OpenCV with its contrib modules, ONNX Runtime for GPUs.
    for wheel in sorted(wheels, key=lambda each: (each not in fixed, each in of_the_cell, -each.size, each.name)):
        listing = listings[wheel]
        differing = (path for path in listing if path in owners and listings[owners[path]][path] != listing[path])
        shared = (path for path in differing if path.partition("/")[0] in (main[wheel], main[owners[path]]))
        if not (path := next(shared, None)) or (wheel in of_the_cell and owners[path] in of_the_cell):
            owners |= {each: wheel for each in listing if each not in owners}
            continue
        loser, winner = wheel, owners[path]
        if winner not in fixed and not _are_builds_of_one_library(loser, winner):
            if (loser.name in named) == (winner.name in named):
                raise InputError(
                    f"{winner.pin} and {loser.pin} both install {path}, and one would overwrite the other.",
                    "list only the one that you need in your requirements; the other is then left out.",
                )
            if loser.name in named:
                loser, winner = winner, loser
                owners = {each: owner for each, owner in owners.items() if owner != loser} | dict.fromkeys(
                    listing, winner
                )
        progress.note_once(f"{loser.pin} is left out, since {winner.pin} installs {path} too")
        dropped[loser] = winner
    return dropped


def _are_builds_of_one_library(one: Wheel, other: Wheel) -> bool:
    return one.name.split("-")[0] == other.name.split("-")[0] not in ("python", "py", "nvidia", "torch")


def _listings(wheels: Sequence[Wheel], fetcher: Fetcher, target: Target) -> dict[Wheel, Listing]:
    store = fetcher.store
    cached = {wheel: store.folder(LISTINGS_FOLDER) / wheel.sha256 for wheel in wheels}

    def save(wheel: Wheel, archive: zipfile.ZipFile) -> None:
        write_text(cached[wheel], json.dumps(_listing(archive)))

    def read_remote(wheel: Wheel, file: dict[str, Any], session: httpx2.Client) -> None:
        with suppress(ClientError), open_wheel(file, session) as archive:
            save(wheel, archive)

    def from_index(indexes: Indexes) -> None:
        with store.scratch() as folder, session_for(indexes) as session, ThreadPoolExecutor(_PARALLEL_READS) as pool:
            packages = list_wheels([wheel.pin for wheel in remote], target, indexes, folder, just_resolved=True)
            files = {name: file for each in packages for name, file in compatible_files(each, target).items()}
            known = [wheel for wheel in remote if wheel.filename in files]
            list(pool.map(lambda wheel: read_remote(wheel, files[wheel.filename], session), known))

    if remote := fetcher.missing(wheel for wheel in wheels if not cached[wheel].exists()):
        with suppress(ClientError):
            try_mirrors(indexes_for(fetcher.mirrors, fetcher.sources, fetcher.cell), from_index)
    # An index that serves only whole files costs no more than the build's own downloads.
    fetcher.fetch(unread := [wheel for wheel in wheels if not cached[wheel].exists()])
    for wheel in unread:
        with zipfile.ZipFile(store.path(wheel.sha256)) as archive:
            save(wheel, archive)
    return {wheel: json.loads(cached[wheel].read_text()) for wheel in wheels}


def _listing(archive: zipfile.ZipFile) -> Listing:
    listing = {}
    for member in archive.infolist():
        path = re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", member.filename)
        is_namespace = path.endswith("__init__.py") and member.file_size < _NAMESPACE_BYTES
        if _CODE.search(path) and not _STRAY.match(path) and not is_namespace:
            listing[path] = member.CRC
    return listing
