"""Removing the images and files that torchkiln created and does not need anymore."""

import json
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.customize.overlaps import LISTINGS_FOLDER
from torchkiln.fetch import TOOLS_FOLDER
from torchkiln.files import read_text
from torchkiln.image.builder import IMPORT_CHECKS_FOLDER
from torchkiln.image.layer_stack import HISTORY_PREFIX
from torchkiln.image.oci import BLOBS_FOLDER, Compression
from torchkiln.image.sbom import read_sbom
from torchkiln.image.step import STAGE_REPOSITORY
from torchkiln.matrix.project import BUILT_IN_ROOT, Project

# Younger scratch folders may belong to a command that still runs.
_ABANDONED_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Unused:
    images: list[str]
    files: list[Path]

    @property
    def file_bytes(self) -> int:
        inside = (file for path in self.files for file in (path, *path.rglob("*")) if file.is_file())
        return sum(file.lstat().st_size for file in inside)


def find_unused(project: Project, store: Store, *, everything: bool) -> Unused:
    """Untagged images, images of cells that left the matrix, and the stages and files that nothing uses."""
    matrix = project.matrix
    current = tuple(matrix.tag(cell, flavor) for cell in matrix.cells for flavor in matrix.flavors)
    built_here = rf"{re.escape(matrix.image.name)}:[\d.]+-cuda[\d.]+-({'|'.join(map(re.escape, matrix.flavors))})(-.+)?"
    old, kept_images, stages = [], [], []
    for image in _own_images():
        tags = image["RepoTags"] or []
        stages += [(tag, image) for tag in tags if tag.startswith(f"{STAGE_REPOSITORY}:")]
        named = [tag for tag in tags if not tag.startswith(f"{STAGE_REPOSITORY}:")]
        unused = [tag for tag in named if re.fullmatch(built_here, tag)]
        unused = [tag for tag in unused if everything or not tag.startswith(current)]
        # Keep an image that someone gave another tag, or pulled by digest.
        if len(unused) < len(named) or (not tags and image["RepoDigests"]):
            kept_images.append(image)
        old += unused if tags or image["RepoDigests"] else [image["Id"]]
    # The containerd store lists no layers of an image whose blobs it had no need to pull.
    chains = [image["RootFS"].get("Layers", []) for image in kept_images]
    for tag, stage in stages:
        layers = stage["RootFS"]["Layers"]
        if not any(chain[: len(layers)] == layers for chain in chains):
            old.append(tag)
    locks = [*project.lockfiles.rglob("*.txt"), *project.root.glob("*.locks/*.txt")]
    locks = [] if everything else [*locks, *BUILT_IN_ROOT.glob("lockfiles/tools/*.txt")]
    needed = {sha256 for lock in locks for sha256 in re.findall(r"--hash=sha256:(\w+)", read_text(lock))}
    for image in kept_images:
        components = json.loads(read_sbom(image["Id"]) or "{}").get("components", [])
        needed |= {digest["content"] for component in components for digest in component.get("hashes", ())}
    files = [file for file in store.files.glob("*") if file.name not in needed]
    kept = {layer.removeprefix("sha256:") for chain in chains for layer in chain}
    compressors = {compression.compressor for compression in Compression}
    for blob in store.root.glob(f"{BLOBS_FOLDER}/*/*"):
        if blob.parent.name not in compressors or blob.name.partition("-")[0] not in kept:
            files.append(blob)
    files += [tool for tool in store.root.glob(f"{TOOLS_FOLDER}/*") if tool.name.partition("-")[2] not in needed]
    files += [path for path in store.root.glob("scratch/*") if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS]
    if everything:
        caches = ("conda", "pip-tools", IMPORT_CHECKS_FOLDER, LISTINGS_FOLDER)
        files += [path for name in caches for path in store.root.glob(name)]
    return Unused(old, files)


def _own_images() -> Iterator[dict[str, Any]]:
    """Identified by their history, not their labels: an image built FROM one of them inherits the labels."""
    client = daemon.connect()
    for image_id in set(client.images(quiet=True)):
        if any(entry["CreatedBy"].startswith(HISTORY_PREFIX) for entry in client.history(image_id)[:1]):
            yield from filter(None, [daemon.inspect(image_id)])


def remove_unused(unused: Unused) -> Unused:
    """Returns what was removed. An image that a container uses is kept."""
    removed = []
    for image in unused.images:
        try:
            daemon.connect().remove_image(image)
            removed.append(image)
        except docker.errors.APIError as error:
            progress.warn(f"cannot remove {image}: {error.explanation}")
    for path in unused.files:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    return Unused(removed, unused.files)
