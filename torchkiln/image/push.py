"""Pushing an image to a registry."""

import re
import time
from dataclasses import dataclass

import docker
import requests

from torchkiln import digests, progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError, raise_if_disk_full
from torchkiln.image import context, sbom
from torchkiln.image.assembly import Assembly
from torchkiln.image.builder import Built
from torchkiln.image.pushed import Pushed
from torchkiln.image.stage import LayerFile
from torchkiln.image.step import STAGES
from torchkiln.matrix.project import host_platform

_PAUSES_SECONDS = (1, 4, 15)
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"


@dataclass(frozen=True)
class Registry:
    host: str
    namespace: str

    @classmethod
    def parse(cls, text: str) -> "Registry":
        """Also takes an address as a browser shows it, with a scheme or a last slash."""
        bare = re.sub(r"^https?://", "", text.strip()).rstrip("/")
        match = re.fullmatch(rf"([A-Za-z0-9.-]+(?::\d+)?)((?:/{_PART})*)", bare)
        # Docker reads any other first part as a Docker Hub account, and would upload there.
        if not match or not (re.search(r"[.:]", match[1]) or match[1] == "localhost"):
            raise InputError(
                f"{re.sub(r'^.*@', '***@', bare)!r} is not HOST/NAMESPACE.",
                "write it in lower case, as in ghcr.io/team or docker.io/team. Passwords go to `docker login`.",
            )
        return cls(match[1].lower(), match[2])

    def repository(self, name: str) -> str:
        return f"{self.host}{self.namespace}/{name}"


def push(built: Built, registry: Registry, store: Store) -> Pushed:
    """The tag that moves goes last, so that it never names an image whose other parts are missing."""
    name, tag = built.tag.split(":")
    repository, platform = registry.repository(name), host_platform()
    tag += "" if platform == "x86_64" else f"-{platform}"
    pinned = f"{tag}-{built.image_id.removeprefix('sha256:')[:12]}"
    upload(built.image_id, repository, pinned)
    _upload_sbom(built, repository, f"{pinned}.sbom", store)
    return Pushed(
        cell=built.cell,
        tag=built.tag,
        platform=platform,
        reference=f"{repository}:{tag}",
        pinned=f"{repository}:{pinned}",
        digest=upload(built.image_id, repository, tag),
        image_id=built.image_id,
        inputs=built.inputs,
        sbom=f"{repository}:{pinned}.sbom",
    )


def _upload_sbom(built: Built, repository: str, tag: str, store: Store) -> None:
    """As an image of one file: some registries, Aliyun's among them, refuse attestations."""
    local = f"{STAGES}:sbom-{built.image_id[-12:]}"
    with store.scratch() as folder:
        (folder / "layer").write_bytes(b"".join(context.stream({"sbom.cdx.json": sbom.read(built.image_id) or b""})))
        layer = LayerFile(folder / "layer", digests.of_file(folder / "layer"))
        Assembly(host_platform()).with_layer("sbom", layer).load(local, store)
    try:
        upload(local, repository, tag)
    finally:
        daemon.remove(local)


def upload(image: str, repository: str, tag: str) -> str:
    """The digest. Credentials are those of `docker login`; a broken upload goes on with the layers that are left."""
    reference = f"{repository}:{tag}"
    before = daemon.inspect(reference)
    daemon.connect().tag(image, repository, tag, force=True)
    try:
        for pause in _PAUSES_SECONDS:
            try:
                return _upload_once(repository, tag)
            except _BrokenUploadError as error:
                progress.warn(f"the upload broke ({error.detail}); trying again in {pause} s.")
                time.sleep(pause)
        return _upload_once(repository, tag)
    finally:
        if before:
            daemon.connect().tag(before["Id"], repository, tag, force=True)
        else:
            daemon.remove(reference)


class _BrokenUploadError(BuilderError):
    def __init__(self, reference: str, detail: str) -> None:
        super().__init__(
            f"cannot push {reference}: {detail}",
            "check the registry's address and the network, and push again; layers that arrived are not sent twice.",
        )
        self.detail = detail


def _upload_once(repository: str, tag: str) -> str:
    reference, digest = f"{repository}:{tag}", None
    sent: dict[str, int] = {}
    try:
        with progress.task(f"push {reference}", daemon.connect().inspect_image(reference)["Size"]) as show:
            for event in daemon.connect().push(repository, tag, stream=True, decode=True):
                if "error" in event:
                    raise _refusal(reference, event["error"])
                if current := event.get("progressDetail", {}).get("current"):
                    sent[event["id"]] = current
                    show(sum(sent.values()))
                if found := re.search(r"digest: (sha256:\w+)", event.get("status", "")):
                    digest = found[1]
            if digest is None:
                raise _BrokenUploadError(reference, "the registry did not confirm it")
    except (docker.errors.APIError, requests.RequestException) as error:
        raise _refusal(reference, getattr(error, "explanation", None) or str(error)) from None
    except docker.errors.DockerException as error:
        raise BuilderError(f"cannot read Docker's credentials: {error}", "run `docker login` again.") from None
    return digest


def _refusal(reference: str, detail: str) -> BuilderError:
    raise_if_disk_full(detail, f"pushing {reference}")
    host = reference.partition("/")[0]
    final = {
        r"unauthorized|denied|no basic auth|authentication required|\b40[13] [A-Z]": (
            f"run `docker login {host}` as a user who may write to this namespace."
        ),
        r"HTTP response to HTTPS|x509": f"give Docker the certificate of {host}, or list it in insecure-registries.",
        r"name unknown|not found|unsupported|\b405 [A-Z]|quota": "check that the namespace exists and takes uploads.",
    }
    for pattern, fix in final.items():
        if re.search(pattern, detail, re.IGNORECASE):
            return BuilderError(f"{host} refused {reference}: {detail}", fix)
    return _BrokenUploadError(reference, detail)
