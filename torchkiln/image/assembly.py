"""Putting layers on top of an image, under a configuration that follows from the contents alone.

An image's ID is the hash of its configuration, where `docker build` writes the time, its version and container ids.
"""

import json
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torchkiln import digests
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, raise_if_disk_full
from torchkiln.image import context
from torchkiln.image.instructions import Instructions
from torchkiln.image.stage import LayerFile
from torchkiln.image.step import EPOCH
from torchkiln.matrix.model import Platform

CREATED = datetime.fromtimestamp(EPOCH, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
_INHERITED = ("Cmd", "Entrypoint", "Env", "ExposedPorts", "Labels", "StopSignal", "User", "Volumes", "WorkingDir")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
MARK = "torchkiln: "


@dataclass(frozen=True)
class Assembly:
    """An image that is not loaded yet: one that the daemon has, and layer files to go on top."""

    platform: Platform
    parent: str | None = None
    layers: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    """Of the top layers."""
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def starting_at(cls, image: str | None, platform: Platform) -> "Assembly":
        if image is None:
            return cls(platform)
        details = daemon.connect().inspect_image(image)
        layers = details["RootFS"]["Layers"]
        history = [entry["CreatedBy"] for entry in reversed(daemon.connect().history(image))]
        names = [text.removeprefix(MARK) for text in history if text.startswith(MARK)]
        settings = {key: details["Config"][key] for key in _INHERITED if details["Config"].get(key)}
        return cls(platform, image, tuple(layers), (*["base"] * (len(layers) - len(names)), *names), (), settings)

    def with_layer(self, name: str, layer: LayerFile) -> "Assembly":
        layers = (*self.layers, f"sha256:{layer.sha256}")
        return replace(self, layers=layers, names=(*self.names, name), files=(*self.files, layer.path))

    def with_settings(self, instructions: Instructions) -> "Assembly":
        environment = dict(pair.split("=", 1) for pair in self.settings.get("Env", ())) | instructions.environment
        changed = {
            "Env": [f"{name}={value}" for name, value in environment.items()],
            "Labels": self.settings.get("Labels", {}) | instructions.labels,
        }
        return replace(self, settings={**self.settings, **instructions.settings, **changed})

    def configuration(self) -> bytes:
        document = {
            "architecture": _ARCHITECTURES[self.platform],
            "os": "linux",
            "created": CREATED,
            "config": {key: value for key, value in self.settings.items() if value},
            "history": [{"created": CREATED, "created_by": MARK + name} for name in self.names],
            "rootfs": {"type": "layers", "diff_ids": self.layers},
        }
        return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()

    def load(self, tag: str, store: Store) -> None:
        """The image that had `tag` before goes, unless it has another."""
        previous = daemon.inspect(tag)
        paths = [f"{number}.tar" for number in range(len(self.layers))]
        config = self.configuration()
        name = f"{digests.of_bytes(config)}.json"
        listing = json.dumps([{"Config": name, "RepoTags": [tag], "Layers": paths}]).encode()
        with store.scratch() as scratch:
            files = list(self.files)
            if self.parent and not daemon.knows_layers_by_hash():
                files = saved_layers(self.parent, scratch) + files
            archive: dict[str, bytes | Path] = dict(zip(paths[-len(files) :], files, strict=True))
            archive |= {name: config, "manifest.json": listing}
            for event in daemon.connect().load_image(context.stream(archive)):
                if "error" in event:
                    raise_if_disk_full(event["error"], f"Docker loaded {tag}")
                    raise BuilderError(f"Docker could not load {tag}: {event['error']}", "build again.")
        if previous and (old := daemon.inspect(previous["Id"])) and not old["RepoTags"]:
            daemon.remove(old["Id"])


def saved_layers(image: str, folder: Path) -> list[Path]:
    with (folder / "image.tar").open("wb") as file:
        file.writelines(daemon.connect().get_image(image))
    with tarfile.open(folder / "image.tar") as archive:
        archive.extractall(folder / "saved", filter="data")
    (folder / "image.tar").unlink()
    return [folder / "saved" / path for path in json.loads((folder / "saved/manifest.json").read_text())[0]["Layers"]]
