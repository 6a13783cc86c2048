"""Stacking layers on an image and loading it into the engine, with a configuration that depends only on the contents.

An image's ID is the hash of its configuration, in which `docker build` would record the time, its own version and
container IDs.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from string import Template
from typing import Any

import docker

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError, raise_if_disk_full
from torchkiln.files import Files, sha256_file
from torchkiln.image.oci import DOCKER_TYPES, MEDIA_TYPES, OCI_TYPES, BlobCache, MediaTypes, OciImage, canonical_json
from torchkiln.image.step import EPOCH, size_of, tar_stream
from torchkiln.matrix.model import ARCHITECTURES, Platform

CREATED = datetime.fromtimestamp(EPOCH, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
_INHERITED = ("Cmd", "Entrypoint", "Env", "ExposedPorts", "Labels", "StopSignal", "User", "Volumes", "WorkingDir")
HISTORY_PREFIX = "torchkiln: "
_COPIES = ("COPY context /context", "COPY --from=stage /out/ /")


@dataclass
class Instructions:
    """A rendered Dockerfile, which the builder executes itself.

    `docker build` copies and hashes each byte of a stage five times, and the bytes of its layers depend on the
    daemon's version and storage driver. The same instructions, run on volumes and loaded as tar files, do neither.
    """

    start: str = ""
    """The last FROM; empty for `scratch`."""
    seed: str = ""
    """A tar file of the context that is the first layer."""
    command: list[str] = field(default_factory=list)
    volumes: list[str] = field(default_factory=list)
    """The volumes to mount while the stage runs."""
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


def parse_dockerfile(dockerfile: str, arguments: Mapping[str, str]) -> Instructions:
    found = Instructions()
    for line in re.findall(r"^[A-Z].*", dockerfile.replace("\\\n", ""), re.MULTILINE):
        word, _, rest = line.partition(" ")
        match word:
            case "ARG" | "COPY" if word == "ARG" or line in _COPIES:
                pass
            case "FROM":
                image = Template(rest.split()[0]).substitute(arguments)
                found = Instructions("" if image == "scratch" else image)
            case "ADD" if rest.endswith(".tar /") and not found.start:
                found.seed = rest.split()[0]
            case "RUN" if rest.startswith("[") and not found.command:
                found.command = json.loads(rest)
            case "VOLUME" if rest.startswith("[") and not found.command:
                found.volumes += json.loads(rest)
            case "ENTRYPOINT" | "CMD":
                found.settings[word.capitalize()] = json.loads(rest)
            case "WORKDIR" | "USER":
                found.settings["WorkingDir" if word == "WORKDIR" else "User"] = rest
            case "ENV" | "LABEL":
                pairs = (pair.replace("\\$", "$").partition("=")[::2] for pair in shlex.split(rest))
                (found.environment if word == "ENV" else found.labels).update(pairs)
            case _:
                raise InputError(
                    f"a template has an instruction that the builder does not support: {line}",
                    "do that work in the stage's script, under templates/scripts.",
                )
    return found


@dataclass(frozen=True)
class LayerFile:
    path: Path
    diff_id: str

    @classmethod
    def of(cls, path: Path) -> "LayerFile":
        return cls(path, f"sha256:{sha256_file(path)}")


@dataclass(frozen=True)
class LayerStack:
    """An image that is not loaded yet: one that the daemon has, and layer files to go on top."""

    platform: Platform
    parent: str | None = None
    layers: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    """The tar files of the top layers."""
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def starting_at(cls, image: str, platform: Platform) -> "LayerStack":
        if not image:
            return cls(platform)
        details = daemon.connect().inspect_image(image)
        layers = details["RootFS"]["Layers"]
        history = [entry["CreatedBy"] for entry in reversed(daemon.connect().history(image))]
        names = [text.removeprefix(HISTORY_PREFIX) for text in history if text.startswith(HISTORY_PREFIX)]
        settings = {key: details["Config"][key] for key in _INHERITED if details["Config"].get(key)}
        return cls(platform, image, tuple(layers), (*["base"] * (len(layers) - len(names)), *names), (), settings)

    def with_layer(self, name: str, layer: LayerFile) -> "LayerStack":
        layers = (*self.layers, layer.diff_id)
        return replace(self, layers=layers, names=(*self.names, name), files=(*self.files, layer.path))

    def with_settings(self, instructions: Instructions) -> "LayerStack":
        environment = dict(pair.split("=", 1) for pair in self.settings.get("Env", ())) | instructions.environment
        changed = {
            "Env": [f"{name}={value}" for name, value in environment.items()],
            "Labels": self.settings.get("Labels", {}) | instructions.labels,
        }
        return replace(self, settings={**self.settings, **instructions.settings, **changed})

    def configuration(self) -> bytes:
        document = {
            "architecture": ARCHITECTURES[self.platform],
            "os": "linux",
            "created": CREATED,
            "config": {key: value for key, value in self.settings.items() if value},
            "history": [{"created": CREATED, "created_by": HISTORY_PREFIX + name} for name in self.names],
            "rootfs": {"type": "layers", "diff_ids": self.layers},
        }
        return canonical_json(document)

    def packed(self, blobs: BlobCache, types: MediaTypes | None = None) -> OciImage:
        count = len(self.layers) - len(self.files)
        below = blobs.of_image(self.parent, self.layers[:count]) if self.parent else []
        on_top = map(blobs.add, self.names[count:], self.files, self.layers[count:])
        return OciImage(self.configuration(), [*below, *on_top], types or MEDIA_TYPES[blobs.compression])


def load_image(image: LayerStack, tag: str, store: Store) -> None:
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
            BlobCache(store).drop_damaged(image.layers)
        raise
    if previous and (old := daemon.inspect(previous["Id"])) and not old["RepoTags"]:
        daemon.remove(old["Id"])


def _docker_archive(image: LayerStack, tag: str) -> Files:
    paths = [f"{number}.tar" for number in range(len(image.layers))]
    listing = canonical_json([{"Config": "config.json", "RepoTags": [tag], "Layers": paths}])
    layers = dict(zip(paths[-len(image.files) :], image.files, strict=True))
    return {**layers, "config.json": image.configuration(), "manifest.json": listing}


def _oci_archive(image: LayerStack, tag: str, store: Store) -> Files:
    """For Podman and the containerd store, which identify a layer by its blob: the same blobs that `push` uploads."""
    # Podman 4 reads no Docker manifest in a layout.
    types = OCI_TYPES if daemon.engine().store == "podman" else DOCKER_TYPES
    known = 0
    if image.parent:
        parent = LayerStack.starting_at(image.parent, image.platform).packed(BlobCache(store), types)
        details = daemon.connect().inspect_image(image.parent)
        names = [details["Id"], *(details["RepoDigests"] or ())]
        # The engine may hold different blobs for a base image, or for an image that an earlier release loaded.
        known = len(parent.blobs) if any(name.endswith(parent.digest) for name in names) else 0
    return image.packed(BlobCache(store), types).layout(daemon.full_name(tag), without=known)


def _send(archive: Files, name: str, tag: str) -> None:
    def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            advance(len(chunk))

    with progress.task(f"load {name}", sum(map(size_of, archive.values())), quiet=True) as advance:
        try:
            events = list(daemon.connect().load_image(counted(tar_stream(archive))))
        except docker.errors.APIError as error:
            events = [{"error": error.explanation}]
        for event in events:
            # The containerd store reports a layer that it could not unpack as a progress message.
            if (failure := event.get("error")) or (failure := event.get("stream", "")).startswith("Error"):
                raise_if_disk_full(failure, f"{daemon.engine().name} loaded {tag}")
                raise BuilderError(f"{daemon.engine().name} could not load {tag}: {failure.strip()}", "build again.")
