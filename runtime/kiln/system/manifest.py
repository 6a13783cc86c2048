"""The image's manifest: all that the builder tells the runtime."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.errors import InputError

DEFAULT_PATH = "/etc/torchkiln/image.json"
FORMAT = 1

Version = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Build:
    """One build of torch, and the hardware that it needs."""

    torch: str
    cuda: str
    architectures: tuple[Version, ...]
    min_driver: str
    image: str | None = None
    """None for a torch that came with no image."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    cell: str
    build: Build
    cells: tuple[Build, ...]
    """Every cell of the matrix, best first."""
    mirrors: Mapping[str, Mapping[str, str]]
    """Profile → client → address."""


def parse_version(text: str) -> Version:
    return tuple(int(part) for part in text.split("."))


def installed_manifest() -> Path | None:
    """`torchkiln install` keeps it below its prefix."""
    path = Path(sys.prefix + DEFAULT_PATH)
    return path if path.exists() else None


def load_manifest() -> Manifest | None:
    """None outside an image or an install."""
    override = os.environ.get("KILN_MANIFEST")
    path = Path(override or installed_manifest() or DEFAULT_PATH)
    fix = "point KILN_MANIFEST at an image's image.json, or unset it." if override else "rebuild the image."
    try:
        return _manifest(json.loads(path.read_bytes()))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not override:
            return None
        raise InputError(f"cannot read the manifest {path}: {error.strerror}.", fix) from None
    except KeyError as error:
        raise InputError(f"the manifest {path} lacks {error}.", fix) from None
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"the manifest {path} is not valid: {error}.", fix) from None


def _manifest(document: dict[str, Any]) -> Manifest:
    if document["format"] != FORMAT:
        raise ValueError(f"it has format {document['format']}, and this runtime reads format {FORMAT}")
    return Manifest(
        cell=document["cell"],
        build=_build(document),
        cells=tuple(_build(cell) for cell in document.get("cells", ())),
        mirrors={
            name: {client: address for client, address in profile.items() if address and isinstance(address, str)}
            for name, profile in document.get("mirrors", {}).items()
        },
    )


def _build(entry: dict[str, Any]) -> Build:
    parse_version(entry["min_driver"])  # validated here, where the message can name the file
    return Build(
        image=entry["image"],
        torch=entry["torch"],
        cuda=entry["cuda"],
        architectures=tuple(parse_version(name) for name in entry["architectures"]),
        min_driver=entry["min_driver"],
    )
