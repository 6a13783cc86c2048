"""Local files: reading text, writing atomically, SHA-256 digests and free disk space."""

import hashlib
import json
import os
import re
import shutil
import tarfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from torchkiln import progress
from torchkiln.errors import DiskFullError, InputError

Files = dict[str, bytes | Path]
"""By relative path: the contents, or a local file that has them."""
_MAX_TEXT_BYTES = 4 * 2**20
UNDECODABLE = "\N{REPLACEMENT CHARACTER}"
"""Harmless in a comment. Readers refuse it anywhere else, instead of guessing a code page."""


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with LF line endings. Other bytes become UNDECODABLE."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "check the path and its permissions.") from None
    if len(data) > _MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of 4 MiB.", "check that it is the file you meant.")
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))


def source_files(top: Path) -> dict[Path, bytes]:
    """The files below `top`, without hidden files, bytecode, and editor or merge backups."""
    ignored = re.compile(r"(^|/)([.#]|__pycache__/)|(~|\.orig|\.rej|\.bak|\.swp)$")
    files = {file.relative_to(top): file for file in sorted(top.rglob("*")) if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if not ignored.search(name.as_posix())}


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a path beside `path` to write to. It replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def write_files(files: Files, folder: Path, copy: Callable[[Path, Path], object] = shutil.copyfile) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            copy(content, folder / name)


def sha256_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_json(value: object) -> str:
    return sha256_bytes(json.dumps(value, sort_keys=True).encode())


def require_space(needs: Mapping[Path, int], what: str, fix: str | None = None) -> None:
    """`needs` gives bytes by folder. Folders on one disk count together."""
    for folder in needs:
        needed = sum(count for other, count in needs.items() if other.stat().st_dev == folder.stat().st_dev)
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise DiskFullError(
                f"not enough disk space for {what}: about {progress.size(needed)} is needed, "
                f"and the disk of {folder} has {progress.size(free)} free.",
                fix,
            )


def tar_member(archive: tarfile.TarFile, member: str | tarfile.TarInfo) -> IO[bytes]:
    file = archive.extractfile(member)
    assert file
    return file
