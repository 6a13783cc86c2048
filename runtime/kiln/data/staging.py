"""Keeps a local copy of a dataset that is in object storage, on the hub or in an archive. Imports no torch."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kiln.data.archives import is_archive, unpacked
from kiln.data.cache import STAGED, cache_folder, drop_unused, hold, locked
from kiln.data.discovery import DataPaths, find_data
from kiln.data.hub_datasets import downloaded
from kiln.data.spec import DataSpec
from kiln.errors import InputError, print_stderr
from kiln.settings import Settings
from kiln.settings.address import Address, HubAddress, sources_in
from kiln.settings.objectives import LANGUAGE_MODELING
from kiln.storage.bucket import Bucket, Unreachable, endpoint
from kiln.storage.download import Wanted, below, download, is_copied
from kiln.system.checks.finding import Finding

_STAGED = "KILN_STAGED"
"""Lists the copies that this command has already synced, so that its ranks and trials skip the sync."""


def data_of(settings: Settings, spec: DataSpec | None = None) -> DataPaths:
    """`spec` is that of a run that is resumed."""
    sources, origins = sources_in(settings.data), {}

    def local(place: Path | Address) -> Path:
        if (copy := local_path(place, settings, spec.encodings if spec else ())) != place:
            origins[copy] = str(place)
        return copy

    places = [local(source.place) for source in sources]
    val, test = (local(place) if place else None for place in (settings.val, settings.test))
    images = settings.images
    if isinstance(images, Path) and not images.exists():
        inside = (places[0] if places[0].is_dir() else places[0].parent) / images  # as in an archive from Kaggle
        images = inside if inside.exists() else images
    images = local(images) if images else None
    says_text = settings.text_column or settings.objective in LANGUAGE_MODELING or (spec and spec.kind == "text")
    is_image_table = True if images or settings.image_column else False if says_text else None
    stored = spec.sources if spec and len(spec.sources) == len(sources) else [None] * len(sources)
    found = []
    for source, place, own in zip(sources, places, stored, strict=True):
        each = find_data(place, val, test, images, is_image_table=is_image_table, stored=own)
        found.append(replace(each, source=source._replace(place=place), origins=origins))
    return _mixed(found) if found[1:] else found[0]


def _mixed(found: list[DataPaths]) -> DataPaths:
    """One dataset's own splits would not score the mixture, so they are left unused."""
    first = found[0]
    if other := next((each for each in found if each.kind != first.kind), None):
        cause = f"{first.shown(first.source.place)} and {first.shown(other.source.place)} are different kinds of data."
        raise InputError(cause, "mix text with text, class folders with class folders, or tables of images.")
    own_splits = [each.splits()[name] for each in found for name in ("val", "test") if name in each.detected]
    return replace(
        first,
        val=None if "val" in first.detected else first.val,
        test=None if "test" in first.detected else first.test,
        detected=first.detected - {"val", "test"},
        mixed_in=tuple(found[1:]),
        findings=tuple(finding for each in found for finding in each.findings),
        unused=(*own_splits, *(path for each in found for path in each.unused)),
    )


def local_path(place: Path | Address, settings: Settings, encodings: tuple[str, ...] = ()) -> Path:
    """Downloads and unpacks it, if it needs that."""
    if isinstance(place, HubAddress):
        known = json.loads(os.environ.get(_STAGED) or "[]")
        path = downloaded(place, cache_folder(settings.cache), refresh=place not in known)
        os.environ[_STAGED] = json.dumps(list(dict.fromkeys([*known, place])))
    else:
        path = staged(place, settings.cache) if isinstance(place, Address) else place
    return unpacked(path, cache_folder(settings.cache), settings.encoding, encodings) if is_archive(path) else path


def staged(address: Address, cache: Path | None) -> Path:
    root = (
        Path(os.environ["KILN_STAGING"])
        if not cache and os.environ.get("KILN_STAGING")
        else cache_folder(cache) / STAGED
    )
    home = root / hashlib.sha256(repr((endpoint(), str(address))).encode()).hexdigest()[:16]
    copy, known = below(home / "data", address.name), json.loads(os.environ.get(_STAGED) or "[]")
    if str(copy) in known and (home / "whole").exists():
        return copy
    with locked(
        root, f"{home.name}/lock", lambda: print_stderr(f"waiting for another command that is downloading {address}")
    ):
        hold(home)
        drop_unused(root)
        _update(Bucket(address), copy, home)
    os.environ[_STAGED] = json.dumps([*known, str(copy)])
    return copy


def _update(bucket: Bucket, copy: Path, home: Path) -> None:
    whole = home / "whole"
    try:
        listing = bucket.list()
    except Unreachable as error:
        if not whole.exists():
            raise
        print_stderr(Finding("data", "warning", error.cause, "the copy on this machine is used."))
        return
    if not listing:
        raise InputError(f"there is nothing at {bucket.address}.", "check the address, and its letter case.")
    # Some tools mark a folder with an empty object of its name.
    folders = {name[:end] for name in listing for end, letter in enumerate(name) if letter == "/"}
    if clash := next((name for name in folders if name in listing and listing[name].bytes), None):
        raise InputError(f"{bucket.address}/{clash} is both a file and a folder.", "rename one of them.")
    files = [
        Wanted(name, listed, below(copy, name) if name else copy)
        for name, listed in listing.items()
        if name not in folders
    ]
    strays = _strays(home / "data", {wanted.target for wanted in files})
    if strays or not all(map(is_copied, files)):
        whole.unlink(missing_ok=True)
        for stray in strays:
            stray.unlink()
            with suppress(OSError):
                os.removedirs(stray.parent)
        download(
            bucket,
            files,
            home / "partial",
            what=bucket.address,
            fix="free some space, or set --cache to a larger disk.",
        )
    whole.touch()


def _strays(top: Path, wanted: set[Path]) -> list[Path]:
    return [path for folder, _, names in os.walk(top) for name in names if (path := Path(folder, name)) not in wanted]
