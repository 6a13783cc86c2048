"""Compares the packages and the layers of two locks, revisions or images."""

import io
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import zstandard

from torchkiln.clients import daemon, process
from torchkiln.clients.registry import Crane
from torchkiln.customize.repository import checkout_of
from torchkiln.errors import InputError, MachineError
from torchkiln.files import read_text, sha256_json, tar_member
from torchkiln.image.builder import Builder
from torchkiln.image.layer_stack import HISTORY_PREFIX, LayerStack
from torchkiln.image.oci import BlobCache
from torchkiln.image.recipe import group_wheels
from torchkiln.image.sbom import SBOM_PATH, read_sbom
from torchkiln.image.step import Step
from torchkiln.lockfile import CondaPackage, Deb, Entry, Wheel, read_lock
from torchkiln.matrix.project import MATRIX_FILE, Project, host_platform

_KINDS: dict[type[Entry], str] = {Wheel: "pypi", CondaPackage: "conda", Deb: "deb"}
Packages = dict[tuple[str, str], tuple[str, str]]
"""The version and the hash, by kind and name."""


@dataclass(frozen=True)
class Contents:
    packages: Packages
    layers: Mapping[str, str]
    """The name, by what identifies a layer."""
    size_of: Callable[[Sequence[str]], int]
    """Of these layers, compressed. It may take work."""
    kind: Literal["a lock", "a revision or folder", "an image"]


@dataclass(frozen=True)
class PackageChange:
    kind: str
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Difference:
    packages: list[PackageChange]
    layers: list[str]
    bytes_to_pull: int
    is_estimate: bool


def compare(before: Contents, after: Contents) -> Difference:
    if before.kind != after.kind:
        raise InputError(f"{before.kind} cannot be compared with {after.kind}.", "name two of one kind.")
    changes = []
    for key in sorted(before.packages | after.packages):
        old, new = before.packages.get(key), after.packages.get(key)
        if old != new:
            is_rebuilt = old and new and old[0] == new[0]
            versions = (each and each[0] + (f" ({each[1][:8]})" if is_rebuilt else "") for each in (old, new))
            changes.append(PackageChange(*key, *versions))
    missing = [identity for identity in after.layers if identity not in before.layers]
    names = [after.layers[identity] for identity in missing]
    return Difference(changes, names, after.size_of(missing), is_estimate=after.kind != "an image")


def read_contents(name: str, builder: Builder, cell: str | None, flavor: str) -> Contents:
    if (path := Path(name)).is_file():
        return _of_lock(path, builder.project)
    if path.is_dir():
        return _of_project(replace(builder, project=Project.load(path)), cell, flavor)
    with suppress(process.ClientError, FileNotFoundError), builder.store.scratch() as scratch:
        process.run(
            ["git", "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"], cwd=builder.project.root
        )
        if not ((root := checkout_of(builder.project.root, name, scratch)) / MATRIX_FILE).is_file():
            raise InputError(f"{name} has no {MATRIX_FILE}.", "choose a later revision.")
        return _of_project(replace(builder, project=Project.load(root)), cell, flavor)
    with suppress(MachineError):
        if ":" in name and daemon.inspect(name):
            return _of_local_image(name, builder)
    if not re.match(r"(localhost|[\w-]+[.:][\w.:-]+)/", name):
        raise InputError(f"{name} is no file, git revision or image here.", "check it; a pushed image needs its host.")
    try:
        return _of_pushed_image(name, Crane(builder.tool("crane")))
    except process.ClientError as failure:
        raise InputError(f"cannot read {name}: {failure.tail(1)}", "check its name, and `docker login`.") from None


def _packages(entries: Iterable[Entry]) -> Packages:
    return {(_KINDS[type(entry)], entry.name): (entry.version, entry.sha256) for entry in entries}


def _total(sizes: Mapping[str, int], layers: Sequence[str]) -> int:
    return sum(sizes[identity] for identity in layers)


def _of_lock(path: Path, project: Project) -> Contents:
    """A layer is about as large as the downloads in it."""
    if "\n# inputs: " not in read_text(path):
        fix = "name a file in lockfiles/ or NAME.locks/, or compare two revisions: torchkiln diff HEAD~1"
        raise InputError(f"{path} is not one of torchkiln's locks.", fix)
    failures = []
    for kind in _KINDS:
        try:
            entries = read_lock(path, kind).entries
        except InputError as error:
            failures.append(error)
            continue
        wheels = [entry for entry in entries if isinstance(entry, Wheel)]
        groups = (
            group_wheels(wheels, project.matrix.layers) if wheels else {"system" if kind is Deb else "conda": entries}
        )
        layers = {sha256_json(sorted(each.sha256 for each in group)): name for name, group in groups.items()}
        sizes = {identity: sum(each.size for each in groups[name]) for identity, name in layers.items()}
        return Contents(_packages(entries), layers, partial(_total, sizes), "a lock")
    raise failures[0]


def _of_project(builder: Builder, cell: str | None, flavor: str) -> Contents:
    recipe = builder.recipe(builder.project.matrix.cell(cell), flavor)
    tools = {*recipe.locks.uv.entries, *recipe.locks.micromamba.entries}

    def size(stage: Step) -> int:
        own = sum(len(file) for name, file in stage.files.items() if isinstance(file, bytes) and name.count("/") > 1)
        return own + sum(entry.size for entry in set(stage.downloads) - tools)

    layers = {each.digest: each.name.removesuffix("-stage") for each in recipe.final_step.stages}
    sizes = {each.digest: size(each) for each in recipe.final_step.stages}
    return Contents(_packages(recipe.contents), layers, partial(_total, sizes), "a revision or folder")


def _of_sbom(image: str, sbom: bytes | None) -> Packages:
    if not sbom:
        raise InputError(f"{image} has no list of its packages.", "compare images that torchkiln built.")
    listed = (each for each in json.loads(sbom)["components"] if "purl" in each)
    return {
        (re.split("[:/]", each["purl"])[1], each["name"]): (each["version"], each["hashes"][0]["content"])
        for each in listed
    }


def _of_local_image(name: str, builder: Builder) -> Contents:
    image, blobs = LayerStack.starting_at(name, host_platform()), BlobCache(builder.store)

    def size_of(layers: Sequence[str]) -> int:
        return sum(blob.path.stat().st_size for blob in blobs.of_image(name, image.layers, only=layers))

    layers = dict(zip(image.layers, image.names, strict=True))
    return Contents(_of_sbom(name, read_sbom(name)), layers, size_of, "an image")


def _of_pushed_image(reference: str, crane: Crane) -> Contents:
    """Only its last layer is downloaded, which is small and has the list of packages."""
    blobs, config = json.loads(crane.manifest(reference)).get("layers", ()), json.loads(crane.config(reference))
    names = [each.get("created_by", "") for each in config.get("history", ()) if not each.get("empty_layer")]
    if not blobs or not names or not names[-1].startswith(HISTORY_PREFIX):
        return Contents(_of_sbom(reference, None), {}, partial(_total, {}), "an image")
    last = crane.blob(f"{re.sub(r'(:[^/@]*)?(@.*)?$', '', reference, count=1)}@{blobs[-1]['digest']}")
    if "zstd" in blobs[-1]["mediaType"]:
        last = zstandard.ZstdDecompressor().stream_reader(last, read_across_frames=True).read()
    with tarfile.open(fileobj=io.BytesIO(last)) as archive:
        sbom = tar_member(archive, SBOM_PATH[1:]).read()
    diff_ids = config["rootfs"]["diff_ids"]
    layers = {diff_id: name.removeprefix(HISTORY_PREFIX) for diff_id, name in zip(diff_ids, names, strict=True)}
    sizes = {diff_id: blob["size"] for diff_id, blob in zip(diff_ids, blobs, strict=True)}
    return Contents(_of_sbom(reference, sbom), layers, partial(_total, sizes), "an image")
