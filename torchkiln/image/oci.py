"""An image as registries and OCI layouts hold it: compressed layers, a configuration and a manifest."""

import gzip
import hashlib
import json
import os
import shutil
import tarfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Any

import deflate
import zstandard

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.files import Files, require_space, sha256_bytes, sha256_file, tar_member
from torchkiln.image.step import STAGE_REPOSITORY

# The containerd store saves a layer as it got it.
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\x28\xb5\x2f\xfd": zstandard.open}


def export_layers(image: str, numbers: Sequence[int], store: Store) -> Iterator[tuple[int, Path]]:
    """Each of these layers as a plain tar file, which is overwritten by the next one."""
    image = _smallest_image_with(image, max(numbers) + 1)
    size = daemon.connect().inspect_image(image)["Size"]
    with store.scratch() as folder:
        require_space({folder: size}, f"a copy of {image}")
        with progress.task(f"read the layers of {image}", size) as advance, (folder / "image.tar").open("wb") as file:
            for chunk in daemon.connect().get_image(image):
                advance(file.write(chunk))
        with tarfile.open(folder / "image.tar") as archive:
            paths = json.load(tar_member(archive, "manifest.json"))[0]["Layers"]
            for number in numbers:
                start = tar_member(archive, paths[number]).read(4)
                opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
                member = tar_member(archive, paths[number])
                with (folder / "layer").open("wb") as layer:
                    shutil.copyfileobj(opener(member) if opener else member, layer, 2**20)
                yield number, folder / "layer"


def _smallest_image_with(image: str, count: int) -> str:
    """The smallest image or stage with this image's lowest `count` layers: an engine saves only whole images."""
    client = daemon.connect()
    names = [image, *client.images(STAGE_REPOSITORY, quiet=True)]
    chains = {name: details["RootFS"].get("Layers", []) for name in names if (details := daemon.inspect(name))}
    fitting = [name for name, chain in chains.items() if chain[:count] == chains[image][:count]]
    return min(fitting, key=lambda name: len(chains[name]))


BLOBS_FOLDER = "layers"
# Each chunk is a gzip member or a zstd frame, so that any number of cores gives the same bytes.
# The chunk's size, the levels and the libraries' pinned versions are all part of every digest.
_CHUNK_BYTES = 2**23
_CORES = os.cpu_count() or 1


class Compression(StrEnum):
    GZIP = "gzip"
    ZSTD = "zstd"

    @property
    def compressor(self) -> str:
        library, level = _COMPRESSORS[self]
        return f"{library}-{version(library)}-level{level}"

    def compress(self, chunk: bytes) -> bytes:
        _, level = _COMPRESSORS[self]
        if self is Compression.GZIP:
            return bytes(deflate.gzip_compress(chunk, level))
        return zstandard.ZstdCompressor(level).compress(chunk)


_COMPRESSORS = {Compression.GZIP: ("deflate", 2), Compression.ZSTD: ("zstandard", 6)}


@dataclass(frozen=True)
class Blob:
    path: Path
    """Named DIFF_ID-DIGEST: the hashes of the layer before and after compression."""

    @property
    def diff_id(self) -> str:
        return f"sha256:{self.path.name.partition('-')[0]}"

    @property
    def digest(self) -> str:
        return f"sha256:{self.path.name.partition('-')[2]}"


@dataclass(frozen=True)
class BlobCache:
    store: Store
    compression: Compression = Compression.GZIP

    @property
    def folder(self) -> Path:
        return self.store.folder(f"{BLOBS_FOLDER}/{self.compression.compressor}")

    def find(self, diff_id: str) -> Blob | None:
        return next(map(Blob, self.folder.glob(f"{diff_id.removeprefix('sha256:')}-*")), None)

    def add(self, name: str, layer: Path, diff_id: str, cancelled: threading.Event | None = None) -> Blob:
        if found := self.find(diff_id):
            return found
        digest = hashlib.sha256()
        with (
            self.store.scratch() as scratch,
            progress.task(f"compress {name}", layer.stat().st_size, quiet=True) as advance,
        ):
            with (scratch / "blob").open("wb") as blob:
                for chunk in _compressed(layer, self.compression):
                    if cancelled and cancelled.is_set():
                        raise InterruptedError
                    digest.update(chunk)
                    blob.write(chunk)
                    advance(_CHUNK_BYTES)
                blob.flush()
                os.fsync(blob.fileno())
            to = self.folder / f"{diff_id.removeprefix('sha256:')}-{digest.hexdigest()}"
            return Blob((scratch / "blob").replace(to))

    def of_image(self, image: str, diff_ids: Sequence[str], only: Sequence[str] | None = None) -> list[Blob]:
        """The image's blobs, or `only` some. Those missing from the store are exported from the engine, all at once."""
        wanted = diff_ids if only is None else only
        found = {diff_id: blob for diff_id in wanted if (blob := self.find(diff_id))}
        if missing := [diff_ids.index(diff_id) for diff_id in wanted if diff_id not in found]:
            for number, layer in export_layers(image, missing, self.store):
                name = f"layer {number + 1} of {len(diff_ids)}"
                found[diff_ids[number]] = self.add(name, layer, diff_ids[number])
        return [found[diff_id] for diff_id in wanted]

    def drop_damaged(self, diff_ids: Sequence[str]) -> bool:
        """Delete corrupted blobs, and return whether there were any. They are recreated when next needed."""
        found = filter(None, map(self.find, dict.fromkeys(diff_ids)))
        damaged = [blob for blob in found if f"sha256:{sha256_file(blob.path)}" != blob.digest]
        for blob in damaged:
            progress.warn(f"the stored copy of the layer {blob.digest[:19]} was damaged, and was deleted.")
            blob.path.unlink()
        return bool(damaged)


def _compressed(layer: Path, compression: Compression) -> Iterator[bytes]:
    with layer.open("rb") as file, ThreadPoolExecutor(_CORES) as pool:
        # Unlike `pool.map`, this holds only a few chunks in memory.
        ahead = deque[Future[bytes]]()
        while chunk := file.read(_CHUNK_BYTES):
            ahead.append(pool.submit(compression.compress, chunk))
            if len(ahead) > _CORES:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


@dataclass(frozen=True)
class MediaTypes:
    manifest: str
    config: str
    layer: str


# Old engines and some registries know only Docker's, which have no zstd.
DOCKER_TYPES = MediaTypes(
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
)
_OCI = "application/vnd.oci.image"
OCI_TYPES = MediaTypes(f"{_OCI}.manifest.v1+json", f"{_OCI}.config.v1+json", f"{_OCI}.layer.v1.tar+gzip")
MEDIA_TYPES = {
    Compression.GZIP: DOCKER_TYPES,
    Compression.ZSTD: MediaTypes(OCI_TYPES.manifest, OCI_TYPES.config, f"{_OCI}.layer.v1.tar+zstd"),
}


@dataclass(frozen=True)
class OciImage:
    config: bytes
    blobs: Sequence[Blob]
    types: MediaTypes = DOCKER_TYPES

    @property
    def manifest(self) -> bytes:
        layers = [
            {"mediaType": self.types.layer, "digest": blob.digest, "size": blob.path.stat().st_size}
            for blob in self.blobs
        ]
        config = _descriptor(self.types.config, self.config)
        return canonical_json(
            {"schemaVersion": 2, "mediaType": self.types.manifest, "config": config, "layers": layers}
        )

    @property
    def digest(self) -> str:
        return digest_of(self.manifest)

    @property
    def id(self) -> str:
        """The configuration's digest: the image's ID, except on the containerd store, which shows `digest`."""
        return digest_of(self.config)

    def layout(self, name: str | None = None, *, without: int = 0) -> Files:
        """An OCI layout's files, omitting the blobs of the lowest `without` layers."""
        names = ("io.containerd.image.name", "org.opencontainers.image.ref.name") if name else ()
        entry = _descriptor(self.types.manifest, self.manifest) | {"annotations": dict.fromkeys(names, name)}
        contents: Files = {self.digest: self.manifest, self.id: self.config}
        contents |= {blob.digest: blob.path for blob in self.blobs[without:]}
        return {
            "oci-layout": canonical_json({"imageLayoutVersion": "1.0.0"}),
            "index.json": canonical_json({"schemaVersion": 2, "manifests": [entry]}),
            **{f"blobs/{digest.replace(':', '/')}": content for digest, content in contents.items()},
        }


def canonical_json(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def digest_of(content: bytes) -> str:
    return f"sha256:{sha256_bytes(content)}"


def _descriptor(media_type: str, content: bytes) -> dict[str, object]:
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}
