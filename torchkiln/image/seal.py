"""Giving an image an ID that follows from its contents alone.

An ID is the hash of the image's configuration, where Docker writes the time, its version and container ids.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torchkiln import digests
from torchkiln.clients import daemon
from torchkiln.errors import BuilderError, raise_if_disk_full
from torchkiln.image import context
from torchkiln.image.step import EPOCH

CREATED = datetime.fromtimestamp(EPOCH, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
_SETTINGS = ("Cmd", "Entrypoint", "Env", "ExposedPorts", "StopSignal", "User", "Volumes", "WorkingDir")


def configuration(built: Mapping[str, Any], layer_names: Sequence[str], labels: Mapping[str, str]) -> bytes:
    """`layer_names` are those of the top layers; any below them are the base image's."""
    layers = built["RootFS"]["Layers"]
    names = [*["base"] * (len(layers) - len(layer_names)), *layer_names]
    settings = {key: built["Config"][key] for key in _SETTINGS if built["Config"].get(key)}
    document = {
        "architecture": built["Architecture"],
        "os": built["Os"],
        "created": CREATED,
        "config": settings | {"Labels": (built["Config"].get("Labels") or {}) | dict(labels)},
        "history": [{"created": CREATED, "created_by": f"torchkiln: {name}"} for name in names],
        "rootfs": {"type": "layers", "diff_ids": layers},
    }
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def seal(image: str, tag: str, layer_names: Sequence[str], labels: Mapping[str, str]) -> None:
    """Tag a twin of `image` that has a canonical configuration."""
    built = daemon.connect().inspect_image(image)
    config = configuration(built, layer_names, labels)
    # The classic image store knows the layers by their hashes, and reads none of them again.
    load(config, tag, {f"{number}.tar": None for number in range(len(built["RootFS"]["Layers"]))})


def load(config: bytes, tag: str, layers: Mapping[str, bytes | Path | None]) -> None:
    name = f"{digests.of_bytes(config)}.json"
    listing = [{"Config": name, "RepoTags": [tag], "Layers": list(layers)}]
    files = {name: config, "manifest.json": json.dumps(listing).encode()}
    archive: Iterator[bytes] = context.stream({k: v for k, v in layers.items() if v is not None} | files)
    for event in daemon.connect().load_image(chunk for chunk in archive if chunk):
        if "error" in event:
            raise_if_disk_full(event["error"], f"Docker loaded {tag}")
            raise BuilderError(f"Docker could not load {tag}: {event['error']}", "build again with --no-cache.")
