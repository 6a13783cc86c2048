"""A step's build context: streamed to the daemon, or written out for plain `docker build`."""

import shlex
import shutil
import tarfile
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

from torchkiln.clients.store import Store
from torchkiln.errors import InputError
from torchkiln.image.step import EPOCH, STAGES, Derived, Step
from torchkiln.lock.entries import Entry

_CHUNK_BYTES = 2**20


def verified(store: Store, entry: Entry) -> Path:
    return store.verified(entry.sha256, entry.filename)


def gather(step: Step, store: Store, scratch: Path) -> dict[str, bytes | Path]:
    files: dict[str, bytes | Path] = {"Dockerfile": step.dockerfile.encode()}
    for number, (name, file) in enumerate(step.files.items()):
        if isinstance(file, Derived):
            file.write(store, scratch / str(number))
            files[name] = scratch / str(number)
        else:
            files[name] = file if isinstance(file, bytes) else verified(store, file)
    return files


def size_of(content: bytes | Path) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def stream(files: Mapping[str, bytes | Path]) -> Iterator[bytes]:
    """A tar archive, with no copy of it on the disk or in memory."""
    for name, content in files.items():
        header = tarfile.TarInfo(name)
        header.size, header.mtime = size_of(content), EPOCH
        chunks = [content] if isinstance(content, bytes) else _chunks(content)
        # An empty chunk would end an HTTP body.
        yield from filter(None, chain([header.tobuf()], chunks, [bytes(-header.size % tarfile.BLOCKSIZE)]))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def _plain(image: str) -> str:
    """`docker build` gives different layers for the same files, so its stages get different tags."""
    return f"{image}-plain" if image.startswith(f"{STAGES}:") else image


def lay_out(last: Step, tag: str, store: Store, to: Path) -> Path:
    """Write one folder per step, and return the script that builds them in order."""
    if to.exists() and any(to.iterdir()):
        raise InputError(f"{to} is not empty.", "remove it, or name another folder.")
    script = ["#!/bin/sh", "set -eux", 'cd "$(dirname "$0")"']
    for number, step in enumerate(last.in_order(), 1):
        folder = f"{number:02}-{step.name}"
        with store.scratch() as scratch:
            for name, content in gather(step, store, scratch).items():
                target = to / folder / name
                target.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, bytes):
                    target.write_bytes(content)
                else:
                    shutil.copyfile(content, target)
        arguments = [f"--build-arg={name}={_plain(value)}" for name, value in step.arguments.items()]
        name = tag if step is last else _plain(step.tag)
        script.append(shlex.join(["docker", "build", "--network=none", f"--tag={name}", *arguments, folder]))
    # Children first, so that each removal frees its space.
    script.append(shlex.join(["docker", "rmi", *(_plain(step.tag) for step in reversed(last.in_order()[:-1]))]))
    (to / "build.sh").write_text("\n".join(script) + "\n")
    (to / "build.sh").chmod(0o755)
    return to / "build.sh"
