"""Pushing an image to a registry."""

import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import docker
import requests

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.process import ClientError
from torchkiln.clients.registry import Cosign, Crane
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError
from torchkiln.files import sha256_file
from torchkiln.image.builder import BuiltImage
from torchkiln.image.layer_stack import LayerFile, LayerStack, load_image
from torchkiln.image.oci import BlobCache, Compression, OciImage, digest_of
from torchkiln.image.recipe import read_sbom
from torchkiln.image.records import PushedImage
from torchkiln.image.step import tar_stream
from torchkiln.matrix.project import host_platform


class EnginePushError(Exception):
    pass


def wants_client_certificate(detail: str) -> bool:
    """nginx finishes the handshake first, and answers with the last of these."""
    return bool(re.search(r"tls: (bad certificate|certificate required)|No required SSL certificate", detail))


def push_with_engine(image: LayerStack, reference: str, store: Store) -> str:
    """Returns the digest. It differs from the recorded one, since the engine compresses the layers itself."""
    client, before = daemon.connect(), daemon.inspect(reference)
    repository, _, tag = reference.rpartition(":")
    if image.files:
        load_image(image, reference, store)
    else:
        client.tag(image.parent, repository, tag, force=True)
    try:
        with progress.task(f"push {reference}"):
            events = list(client.push(repository, tag, stream=True, decode=True))
    except (docker.errors.DockerException, requests.RequestException) as error:
        raise EnginePushError(getattr(error, "explanation", None) or str(error)) from None
    except KeyError as error:  # Podman's error response lacks the key that the SDK reads
        raise EnginePushError(getattr(error.__context__, "response", requests.Response()).text.strip()) from None
    finally:
        if before and daemon.inspect(before["Id"]):
            client.tag(before["Id"], repository, tag, force=True)
        else:
            daemon.remove(reference)
    for event in events:
        if "error" in event:
            raise EnginePushError(event["error"])
        if found := re.search(r"digest: (sha256:\w+)", event.get("status", "")):
            return found[1]
    raise EnginePushError("the registry did not confirm it")


_RETRY_SECONDS = (1, 4, 15)
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"


@dataclass(frozen=True)
class Registry:
    host: str
    namespace: str

    @classmethod
    def parse(cls, text: str) -> "Registry":
        """Also accepts a URL, with a scheme or a trailing slash."""
        bare = re.sub(r"^https?://", "", text.strip()).rstrip("/")
        match = re.fullmatch(rf"([A-Za-z0-9.-]+(?::\d+)?)((?:/{_PART})*)", bare)
        # Docker reads any other first part as a Docker Hub account, and would upload there.
        if not match or not (re.search(r"[.:]", match[1]) or match[1] == "localhost"):
            raise InputError(
                f"{re.sub(r'^.*@', '***@', bare)!r} is not HOST/NAMESPACE.",
                "write it in lower case, as in ghcr.io/team or docker.io/team. Use `docker login` for passwords.",
            )
        return cls(match[1].lower(), match[2])

    def repository(self, name: str) -> str:
        return f"{self.host}{self.namespace}/{name}"


@dataclass(frozen=True)
class Pusher:
    crane: Crane
    blobs: BlobCache
    cosign: Cosign | None = None
    _left_to_engine: set[str] = field(default_factory=set)
    """The hosts that have asked for a client certificate."""

    def push(self, built: BuiltImage, registry: Registry) -> PushedImage:
        """The mutable tag is pushed last, so that it never names an image whose other parts are missing."""
        name, tag = built.tag.split(":")
        repository, platform = registry.repository(name), host_platform()
        image = LayerStack.starting_at(built.image_id, platform)
        image_id = digest_of(image.configuration())
        tag += "" if platform == "x86_64" else f"-{platform}"
        pinned = f"{repository}:{tag}-{image_id.removeprefix('sha256:')[:12]}"
        pinned += "" if self.blobs.compression is Compression.GZIP else f"-{self.blobs.compression}"
        digest = self.upload(image, pinned)
        with self.blobs.store.scratch() as folder:
            (sbom_file := folder / "sbom.cdx.json").write_bytes(read_sbom(built.image_id) or b"")
            self._upload_sbom(sbom_file, f"{pinned}.sbom")
            if self.cosign:
                self.cosign.sign(f"{repository}@{digest}", sbom_file)
        self.upload(image, f"{repository}:{tag}")
        return PushedImage(
            cell=built.cell,
            tag=built.tag,
            platform=platform,
            reference=f"{repository}:{tag}",
            pinned=pinned,
            digest=digest,
            image_id=image_id,
            inputs=built.inputs,
            sbom=f"{pinned}.sbom",
        )

    def _upload_sbom(self, sbom_file: Path, reference: str) -> None:
        """As an image of one file: some registries, Aliyun's among them, refuse attestations."""
        (layer := sbom_file.with_name("layer")).write_bytes(b"".join(tar_stream({sbom_file.name: sbom_file})))
        image = LayerStack(host_platform()).with_layer("sbom", LayerFile(layer, sha256_file(layer)))
        replace(self, blobs=BlobCache(self.blobs.store)).upload(image, reference)

    def upload(self, image: LayerStack, reference: str) -> str:
        """Returns the digest. A failed upload is retried with the remaining layers."""
        pauses, host = list(_RETRY_SECONDS), reference.partition("/")[0]
        while True:
            try:
                if host in self._left_to_engine:
                    return push_with_engine(image, reference, self.blobs.store)
                return self._upload_once(image.packed(self.blobs), reference)
            except EnginePushError as error:
                detail = str(error)
            except ClientError as failure:
                detail = failure.tail(1).removeprefix("Error: ")
                if wants_client_certificate(failure.tail(20)):
                    self._leave_to_engine(host)
                    continue
            if "DIGEST_INVALID" in detail and self.blobs.drop_damaged(image.layers):
                continue
            if refused := _permanent_error(reference, detail):
                raise refused
            if not pauses:
                raise BuilderError(
                    f"cannot push {reference}: {detail}",
                    "check the registry's address and the network, and push again; "
                    "layers that arrived are not sent twice.",
                )
            progress.warn(f"the upload failed ({detail}); trying again in {pauses[0]} s.")
            time.sleep(pauses.pop(0))

    def _leave_to_engine(self, host: str) -> None:
        cause = f"{host} asks for a client certificate, which only {daemon.engine().name} itself can send"
        if self.cosign or self.blobs.compression is not Compression.GZIP:
            raise BuilderError(f"{cause}.", "push without --sign and --compression zstd.")
        progress.warn(f"{cause}. It pushes the same image, but its digest will differ from the recorded one.")
        self._left_to_engine.add(host)

    def _upload_once(self, image: OciImage, reference: str) -> str:
        sizes, there = {blob.digest: blob.path.stat().st_size for blob in image.blobs}, set[str]()

        def on_blob(digest: str) -> None:
            there.add(digest)
            show(sum(sizes.get(each, 0) for each in there))

        with self.blobs.store.scratch() as folder, progress.task(f"push {reference}", sum(sizes.values())) as show:
            for name, content in image.layout().items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, bytes):
                    (folder / name).write_bytes(content)
                else:
                    (folder / name).hardlink_to(content)
            self.crane.push(folder, reference, on_blob)
        return image.digest


def _permanent_error(reference: str, detail: str) -> BuilderError | None:
    """The error for a failure that retrying cannot fix, or else None."""
    host = reference.partition("/")[0]
    if wants_client_certificate(detail):
        return BuilderError(
            f"{host} refused {reference}: {detail}", f"put client.cert and client.key in /etc/docker/certs.d/{host}."
        )
    final = {
        r"error getting credentials|parsing config file": "fix ~/.docker/config.json, or run `docker login` again.",
        r"unauthorized|denied|no basic auth|authentication required|\b40[13] [A-Z]": (
            f"run `docker login {host}` as a user who may write to this namespace."
        ),
        r"^(?!.*http://).*HTTP response to HTTPS|x509": (
            f"put the certificate of {host} in /etc/docker/certs.d/{host}, or list it in insecure-registries."
        ),
        r"name.unknown|not found|unsupported|\b405 [A-Z]|quota": "check that the namespace exists and accepts pushes.",
        r"manifest.invalid": "push without --compression zstd, which needs a registry that accepts OCI images.",
    }
    for pattern, fix in final.items():
        if re.search(pattern, detail, re.IGNORECASE):
            return BuilderError(f"{host} refused {reference}: {detail}", fix)
    return None
