"""Layers as a registry holds them: compressed once, to the same bytes on any machine, and kept in the store."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path

import deflate
import zstandard

from torchkiln import digests, progress
from torchkiln.clients.store import Store
from torchkiln.image.saved import saved_layers

FOLDER = "layers"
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
class Blobs:
    store: Store
    compression: Compression = Compression.GZIP

    @property
    def folder(self) -> Path:
        return self.store.folder(f"{FOLDER}/{self.compression.compressor}")

    def find(self, diff_id: str) -> Blob | None:
        return next(map(Blob, self.folder.glob(f"{diff_id.removeprefix('sha256:')}-*")), None)

    def add(self, name: str, layer: Path, diff_id: str, cancelled: threading.Event | None = None) -> Blob:
        if found := self.find(diff_id):
            return found
        digest = hashlib.sha256()
        with (
            self.store.scratch() as scratch,
            progress.task(f"compress {name}", layer.stat().st_size, quiet=True) as show,
        ):
            with (scratch / "blob").open("wb") as blob:
                for number, chunk in enumerate(_compressed(layer, self.compression), 1):
                    if cancelled and cancelled.is_set():
                        raise InterruptedError
                    digest.update(chunk)
                    blob.write(chunk)
                    show(number * _CHUNK_BYTES)
                blob.flush()
                os.fsync(blob.fileno())
            to = self.folder / f"{diff_id.removeprefix('sha256:')}-{digest.hexdigest()}"
            return Blob((scratch / "blob").replace(to))

    def of_image(self, image: str, diff_ids: Sequence[str]) -> list[Blob]:
        """The image's blobs. Those missing from the store, such as a base image's, are exported from the engine."""
        found = {diff_id: blob for diff_id in diff_ids if (blob := self.find(diff_id))}
        if missing := [number for number, diff_id in enumerate(diff_ids) if diff_id not in found]:
            for number, layer in saved_layers(image, missing, self.store):
                name = f"layer {number + 1} of {len(diff_ids)}"
                found[diff_ids[number]] = self.add(name, layer, diff_ids[number])
        return [found[diff_id] for diff_id in diff_ids]

    def drop_damaged(self, diff_ids: Sequence[str]) -> bool:
        """Delete corrupted blobs, and return whether there were any. They are recreated when next needed."""
        found = filter(None, map(self.find, dict.fromkeys(diff_ids)))
        damaged = [blob for blob in found if f"sha256:{digests.of_file(blob.path)}" != blob.digest]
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
