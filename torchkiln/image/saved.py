"""Reading layers out of the engine, as `docker save` does."""

import gzip
import json
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import zstandard

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.fetch.space import require_space
from torchkiln.image.step import STAGES

# The containerd store saves a layer as it got it.
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\x28\xb5\x2f\xfd": zstandard.open}


def saved_layers(image: str, numbers: Sequence[int], store: Store) -> Iterator[tuple[int, Path]]:
    """Each of these layers as a plain tar file, which is overwritten by the next one."""
    image = _smallest_with(image, max(numbers) + 1)
    size = daemon.connect().inspect_image(image)["Size"]
    with store.scratch() as folder:
        require_space({folder: size}, f"a copy of {image}")
        with progress.task(f"read the layers of {image}", size) as show, (folder / "image.tar").open("wb") as file:
            for chunk in daemon.connect().get_image(image):
                file.write(chunk)
                show(file.tell())
        with tarfile.open(folder / "image.tar") as archive:
            paths = json.load(_member(archive, "manifest.json"))[0]["Layers"]
            for number in numbers:
                start = _member(archive, paths[number]).read(4)
                opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
                member = _member(archive, paths[number])
                with (folder / "layer").open("wb") as layer:
                    shutil.copyfileobj(opener(member) if opener else member, layer, 2**20)
                yield number, folder / "layer"


def _smallest_with(image: str, count: int) -> str:
    """The smallest image or stage with this image's lowest `count` layers: an engine saves only whole images."""
    client = daemon.connect()
    names = [image, *client.images(STAGES, quiet=True)]
    chains = {name: details["RootFS"].get("Layers", []) for name in names if (details := daemon.inspect(name))}
    fitting = [name for name, chain in chains.items() if chain[:count] == chains[image][:count]]
    return min(fitting, key=lambda name: len(chains[name]))


def _member(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    file = archive.extractfile(name)
    assert file
    return file
