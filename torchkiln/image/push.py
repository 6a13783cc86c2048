"""Pushing an image to a registry."""

import os
import re
import time
from contextlib import suppress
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
from torchkiln.files import write_files
from torchkiln.image.layer_stack import LayerFile, LayerStack, load_image
from torchkiln.image.oci import BlobCache, Compression, OciImage, digest_of
from torchkiln.image.recipe import Recipe
from torchkiln.image.records import PushedImage
from torchkiln.image.sbom import read_sbom
from torchkiln.image.step import tar_stream
from torchkiln.matrix.project import host_platform

_RETRY_SECONDS = (1, 4, 15)
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
# nginx finishes the handshake first, and answers with the last of these.
_NEEDS_CLIENT_CERTIFICATE = r"tls: (bad certificate|certificate required)|No required SSL certificate"


def parse_registry(text: str) -> str:
    """HOST/NAMESPACE. Also accepts a URL, with a scheme or a trailing slash."""
    bare = re.sub(r"^https?://", "", text.strip()).rstrip("/")
    match = re.fullmatch(rf"([A-Za-z0-9.-]+(?::\d+)?)((?:/{_PART})*)", bare)
    # Docker reads any other first part as a Docker Hub account, and would upload there.
    if not match or not (re.search(r"[.:]", match[1]) or match[1] == "localhost"):
        raise InputError(
            f"{re.sub(r'^.*@', '***@', bare)!r} is not HOST/NAMESPACE.",
            "write it in lower case, as in ghcr.io/team or docker.io/team. Use `docker login` for passwords.",
        )
    return match[1].lower() + match[2]


class ImmutableTagError(BuilderError):
    """The registry does not let the tag move."""


@dataclass(frozen=True)
class Pusher:
    crane: Crane
    blobs: BlobCache
    cosign: Cosign | None = None
    _engine_hosts: set[str] = field(default_factory=set)
    """The hosts that have asked for a client certificate."""

    def push(self, recipe: Recipe, local_id: str, registry: str) -> PushedImage:
        """The mutable tag is pushed last, so that it never names an image whose other parts are missing."""
        name, tag = recipe.tag.split(":")
        repository, platform = f"{registry}/{name}", host_platform()
        image = LayerStack.starting_at(local_id, platform)
        image_id = digest_of(image.configuration())
        tag += "" if platform == "x86_64" else f"-{platform}"
        pinned = f"{repository}:{tag}-{image_id.removeprefix('sha256:')[:12]}"
        pinned += "" if self.blobs.compression is Compression.GZIP else f"-{self.blobs.compression}"
        digest = self.upload(image, pinned)
        with self.blobs.store.scratch() as folder:
            (sbom_file := folder / "sbom.cdx.json").write_bytes(read_sbom(local_id) or b"")
            self._upload_sbom(sbom_file, f"{pinned}.sbom")
            if self.cosign:
                self.cosign.sign(f"{repository}@{digest}", sbom_file)
        try:
            self.upload(image, reference := f"{repository}:{tag}")
        except ImmutableTagError:
            progress.warn(f"{reference} is immutable, and still names an earlier image. This one is {pinned}.")
            reference = pinned
        return PushedImage(
            cell=recipe.locks.cell.name,
            tag=recipe.tag,
            platform=platform,
            reference=reference,
            pinned=pinned,
            digest=digest,
            image_id=image_id,
            inputs=recipe.final_step.digest,
            sbom=f"{pinned}.sbom",
        )

    def _upload_sbom(self, sbom_file: Path, reference: str) -> None:
        """As an image of one file: some registries, Aliyun's among them, refuse attestations."""
        (layer := sbom_file.with_name("layer")).write_bytes(b"".join(tar_stream({sbom_file.name: sbom_file})))
        image = LayerStack(host_platform()).with_layer("sbom", LayerFile.of(layer))
        replace(self, blobs=BlobCache(self.blobs.store)).upload(image, reference)

    def upload(self, image: LayerStack, reference: str) -> str:
        """Returns the digest. A failed upload is retried with the remaining layers."""
        pauses, host = list(_RETRY_SECONDS), reference.partition("/")[0]
        while True:
            try:
                if host in self._engine_hosts:
                    return _push_with_engine(image, reference, self.blobs.store)
                return self._upload_once(image.packed(self.blobs), reference)
            except ClientError as failure:
                detail = failure.tail(1).removeprefix("Error: ")
                if host in self._engine_hosts:
                    detail = failure.output
                elif re.search(_NEEDS_CLIENT_CERTIFICATE, failure.tail(20)):
                    self._switch_to_engine(host)
                    continue
            if "DIGEST_INVALID" in detail and self.blobs.drop_damaged(image.layers):
                continue
            if re.search(r"(?i)immutable|cannot be overwritten", detail):
                return self._require_same_image(image, reference, detail)
            _raise_if_permanent(reference, detail)
            if not pauses:
                raise BuilderError(
                    f"cannot push {reference}: {detail}",
                    "check the registry's address and the network, and push again; "
                    "layers that arrived are not sent twice.",
                )
            progress.warn(f"the upload failed ({detail}); trying again in {pauses[0]} s.")
            time.sleep(pauses.pop(0))

    def _require_same_image(self, image: LayerStack, reference: str, detail: str) -> str:
        """Some registries refuse to write an immutable tag again, even with what it names already."""
        with suppress(ClientError):
            if (digest := image.packed(self.blobs).digest) == self.crane.digest(reference):
                return digest
        fix = "delete that tag, or exempt it from the repository's rule for immutable tags."
        raise ImmutableTagError(f"{reference} is immutable, and names another image: {detail}", fix)

    def _switch_to_engine(self, host: str) -> None:
        cause = f"{host} asks for a client certificate, which only {daemon.engine().name} itself can send"
        if self.cosign or self.blobs.compression is not Compression.GZIP:
            raise BuilderError(f"{cause}.", "push without --sign and --compression zstd.")
        progress.warn(f"{cause}. It pushes the same image, but its digest will differ from the recorded one.")
        self._engine_hosts.add(host)

    def _upload_once(self, image: OciImage, reference: str) -> str:
        sizes = {blob.digest: blob.path.stat().st_size for blob in image.blobs}
        with self.blobs.store.scratch() as folder, progress.task(f"push {reference}", sum(sizes.values())) as advance:
            write_files(image.layout(), folder, os.link)
            self.crane.push(folder, reference, lambda digest: advance(sizes.pop(digest, 0)))
        return image.digest


def _push_with_engine(image: LayerStack, reference: str, store: Store) -> str:
    """`docker push`, since crane cannot send a client certificate. The engine compresses anew, to another digest."""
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
        raise ClientError(getattr(error, "explanation", None) or str(error)) from None
    except KeyError as error:  # Podman's error response lacks the key that the SDK reads
        raise ClientError(getattr(error.__context__, "response", requests.Response()).text.strip()) from None
    finally:
        if before and daemon.inspect(before["Id"]):
            client.tag(before["Id"], repository, tag, force=True)
        else:
            daemon.remove(reference)
    for event in events:
        if "error" in event:
            raise ClientError(event["error"])
        if found := re.search(r"digest: (sha256:\w+)", event.get("status", "")):
            return found[1]
    raise ClientError("the registry did not confirm it")


def _raise_if_permanent(reference: str, detail: str) -> None:
    """Raise for a failure that retrying cannot fix."""
    host = reference.partition("/")[0]
    fixes = {
        _NEEDS_CLIENT_CERTIFICATE: f"put client.cert and client.key in /etc/docker/certs.d/{host}.",
        r"error getting credentials|parsing config file": "fix ~/.docker/config.json, or run `docker login` again.",
        # Harbor sends this as DENIED.
        r"quota|exceed.* (upper )?limit": "delete old images there, or have its storage quota raised; then push again.",
        r"unauthorized|denied|no basic auth|authentication required|\b40[13] [A-Z]": (
            f"run `docker login {host}` as a user who may write to this namespace."
        ),
        r"^(?!.*http://).*HTTP response to HTTPS|x509": (
            f"put the certificate of {host} in /etc/docker/certs.d/{host}, or list it in insecure-registries."
        ),
        r"name.unknown|not found|unsupported|\b405 [A-Z]": "check that the namespace exists and accepts pushes.",
        r"manifest.invalid": "push without --compression zstd, which needs a registry that accepts OCI images.",
    }
    for pattern, fix in fixes.items():
        if re.search(pattern, detail, re.IGNORECASE):
            raise BuilderError(f"{host} refused {reference}: {detail}", fix)
