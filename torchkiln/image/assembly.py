"""Stacking layers on an image, with a configuration that depends only on the contents.

An image's ID is the hash of its configuration, in which `docker build` would record the time, its own version and
container IDs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torchkiln.clients import daemon
from torchkiln.image import oci
from torchkiln.image.blobs import Blobs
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
    """The tar files of the top layers."""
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
        layers = (*self.layers, layer.diff_id)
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
        return oci.as_json(document)

    def packed(self, blobs: Blobs, types: oci.MediaTypes | None = None) -> oci.Image:
        count = len(self.layers) - len(self.files)
        below = blobs.of_image(self.parent, self.layers[:count]) if self.parent else []
        on_top = map(blobs.add, self.names[count:], self.files, self.layers[count:])
        return oci.Image(self.configuration(), [*below, *on_top], types or oci.PUSHED_AS[blobs.compression])
