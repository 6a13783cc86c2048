"""An image as registries and OCI layouts hold it. The hash of its manifest is the digest that people pin."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import digests
from torchkiln.image.blobs import Blob, Compression


@dataclass(frozen=True)
class MediaTypes:
    manifest: str
    config: str
    layer: str


# Old engines and some registries know only Docker's, which have no zstd.
DOCKER = MediaTypes(
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
)
_OCI = "application/vnd.oci.image"
OCI = MediaTypes(f"{_OCI}.manifest.v1+json", f"{_OCI}.config.v1+json", f"{_OCI}.layer.v1.tar+gzip")
PUSHED_AS = {
    Compression.GZIP: DOCKER,
    Compression.ZSTD: MediaTypes(OCI.manifest, OCI.config, f"{_OCI}.layer.v1.tar+zstd"),
}


@dataclass(frozen=True)
class Image:
    config: bytes
    blobs: Sequence[Blob]
    types: MediaTypes = DOCKER

    @property
    def manifest(self) -> bytes:
        layers = [
            {"mediaType": self.types.layer, "digest": blob.digest, "size": blob.path.stat().st_size}
            for blob in self.blobs
        ]
        config = _descriptor(self.types.config, self.config)
        return as_json({"schemaVersion": 2, "mediaType": self.types.manifest, "config": config, "layers": layers})

    @property
    def digest(self) -> str:
        return digest_of(self.manifest)

    @property
    def id(self) -> str:
        """The configuration's digest: the image's ID, except on the containerd store, which shows `digest`."""
        return digest_of(self.config)

    def layout(self, name: str | None = None, *, without: int = 0) -> dict[str, bytes | Path]:
        """An OCI layout's files, omitting the blobs of the lowest `without` layers."""
        names = ("io.containerd.image.name", "org.opencontainers.image.ref.name") if name else ()
        entry = _descriptor(self.types.manifest, self.manifest) | {"annotations": dict.fromkeys(names, name)}
        contents: dict[str, bytes | Path] = {self.digest: self.manifest, self.id: self.config}
        contents |= {blob.digest: blob.path for blob in self.blobs[without:]}
        return {
            "oci-layout": as_json({"imageLayoutVersion": "1.0.0"}),
            "index.json": as_json({"schemaVersion": 2, "manifests": [entry]}),
            **{f"blobs/{digest.replace(':', '/')}": content for digest, content in contents.items()},
        }


def as_json(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def digest_of(content: bytes) -> str:
    return f"sha256:{digests.of_bytes(content)}"


def _descriptor(media_type: str, content: bytes) -> dict[str, object]:
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}
