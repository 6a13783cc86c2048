"""Rebuilding an image without the cache, and finding the first difference between the two builds."""

import dataclasses
import hashlib
import tarfile
from pathlib import Path

from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.image.assembly import Assembly
from torchkiln.image.builder import Builder
from torchkiln.image.recipe import Recipe
from torchkiln.image.saved import saved_layers
from torchkiln.image.step import STAGES
from torchkiln.verify.checks import Finding


def check_rebuild(builder: Builder, recipe: Recipe) -> Finding:
    """The original image keeps its tag, whatever the result."""
    first = daemon.connect().inspect_image(recipe.tag)["Id"]
    held, second = f"{STAGES}:verify-{first[-12:]}", None
    daemon.connect().tag(first, *held.split(":"))
    try:
        second = dataclasses.replace(builder, no_cache=True).build(recipe).image_id
        if second == first:
            return Finding("rebuild", "ok", f"an uncached build has the same ID, {first}")
        return Finding("rebuild", "failed", first_difference(first, second, recipe, builder.store))
    finally:
        daemon.connect().tag(first, *recipe.tag.split(":"), force=True)
        daemon.remove(held)
        if second and second != first:
            daemon.remove(second)


def first_difference(first: str, second: str, recipe: Recipe, store: Store) -> str:
    one, other = (Assembly.starting_at(image, recipe.locks.platform) for image in (first, second))
    number = next((n for n, pair in enumerate(zip(one.layers, other.layers, strict=False)) if len(set(pair)) > 1), None)
    if number is None and len(one.layers) == len(other.layers):
        keys = sorted(
            key for key in {*one.settings, *other.settings} if one.settings.get(key) != other.settings.get(key)
        )
        return f"the layers are the same, and the configuration differs in {', '.join(keys) or 'its history'}"
    number = min(len(one.layers), len(other.layers)) if number is None else number
    before, after = (_listing(image, number, store) for image in (one, other))
    both = before | after
    name = max(one.names, other.names, key=len)[number]
    # Files before folders, whose times change with any file in them.
    for path in sorted(both, key=lambda path: (both[path]["is_folder"], path)):
        if path not in before or path not in after:
            return f"/{path} is only in the {'first' if path in before else 'second'} build (layer {name})"
        if differing := [key for key in before[path] if before[path][key] != after[path][key]]:
            return f"/{path} differs in its {', '.join(differing)} (layer {name})"
    return f"the layer {name} holds the same files, packed differently"


def _listing(image: Assembly, number: int, store: Store) -> dict[str, dict[str, object]]:
    if not image.parent or number >= len(image.layers):
        return {}
    return {path: facts for _, layer in saved_layers(image.parent, [number], store) for path, facts in _files(layer)}


def _files(layer: Path) -> list[tuple[str, dict[str, object]]]:
    found = []
    with tarfile.open(layer) as archive:
        for member in archive:
            file = archive.extractfile(member) if member.isfile() else None
            contents = hashlib.file_digest(file, "sha256").digest() if file else member.linkname  # type: ignore[call-overload]
            facts = {"contents": contents, "mode": member.mode, "owner": (member.uid, member.gid), "time": member.mtime}
            found.append((member.name, {**facts, "is_folder": member.isdir()}))
    return found
