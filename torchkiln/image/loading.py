"""Loading an image into the engine, skipping the layers that it already has."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import docker

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, raise_if_disk_full
from torchkiln.image import context, oci
from torchkiln.image.assembly import Assembly
from torchkiln.image.blobs import Blobs

Archive = Mapping[str, bytes | Path]


def load(image: Assembly, tag: str, store: Store) -> None:
    """The image that previously had `tag` is removed, unless it has another tag."""
    previous = daemon.inspect(tag)
    is_classic = daemon.engine().store == "classic"
    archive = _docker_archive(image, tag) if is_classic else _oci_archive(image, tag, store)
    try:
        _send(archive, image.names[-1], tag)
    except BuilderError:
        if not is_classic:
            # The containerd store names an image before it unpacks it.
            if (left := daemon.inspect(tag)) and left["Id"] != (previous and previous["Id"]):
                daemon.remove(tag)
            Blobs(store).drop_damaged(image.layers)
        raise
    if previous and (old := daemon.inspect(previous["Id"])) and not old["RepoTags"]:
        daemon.remove(old["Id"])


def _docker_archive(image: Assembly, tag: str) -> Archive:
    paths = [f"{number}.tar" for number in range(len(image.layers))]
    listing = oci.as_json([{"Config": "config.json", "RepoTags": [tag], "Layers": paths}])
    layers = dict(zip(paths[-len(image.files) :], image.files, strict=True))
    return {**layers, "config.json": image.configuration(), "manifest.json": listing}


def _oci_archive(image: Assembly, tag: str, store: Store) -> Archive:
    """For Podman and the containerd store, which identify a layer by its blob: the same blobs that `push` uploads."""
    # Podman 4 reads no Docker manifest in a layout.
    types = oci.OCI if daemon.engine().store == "podman" else oci.DOCKER
    known = 0
    if image.parent:
        parent = Assembly.starting_at(image.parent, image.platform).packed(Blobs(store), types)
        details = daemon.connect().inspect_image(image.parent)
        names = [details["Id"], *(details["RepoDigests"] or ())]
        # The engine may hold different blobs for a base image, or for an image that an earlier release loaded.
        known = len(parent.blobs) if any(name.endswith(parent.digest) for name in names) else 0
    return image.packed(Blobs(store), types).layout(daemon.full_name(tag), without=known)


def _send(archive: Archive, name: str, tag: str) -> None:
    def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
        sent = 0
        for chunk in chunks:
            yield chunk
            show(sent := sent + len(chunk))

    with progress.task(f"load {name}", sum(map(context.size_of, archive.values())), quiet=True) as show:
        try:
            events = list(daemon.connect().load_image(counted(context.stream(archive))))
        except docker.errors.APIError as error:
            events = [{"error": error.explanation}]
        for event in events:
            # The containerd store reports a layer that it could not unpack as a progress message.
            if (failure := event.get("error")) or (failure := event.get("stream", "")).startswith("Error"):
                raise_if_disk_full(failure, f"{daemon.engine().name} loaded {tag}")
                raise BuilderError(f"{daemon.engine().name} could not load {tag}: {failure.strip()}", "build again.")
