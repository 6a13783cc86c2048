"""Local files: reading text, writing atomically, SHA-256 digests and free disk space."""

import hashlib
import json
import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import charset_normalizer

from torchkiln import progress
from torchkiln.errors import DiskFullError, InputError

_MAX_TEXT_BYTES = 4 * 2**20
UNICODE = ("utf_8", "utf_16", "utf_32")
_ENCODINGS = [*UNICODE, "gb18030", "cp950", "cp932", "cp1251", "cp1252"]


def read_text(path: Path) -> str:
    """The file's text with LF line endings."""
    text, encoding = read_with_encoding(path)
    if encoding not in UNICODE:
        progress.note(f"{path} is not UTF-8, and is read as {encoding}")
    return text


def read_with_encoding(path: Path) -> tuple[str, str]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "check the path and its permissions.") from None
    if len(data) > _MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of 4 MiB.", "check that it is the file you meant.")
    matches = charset_normalizer.from_bytes(data, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    match = next((each for each in matches if each.encoding in UNICODE), matches.best())
    if match is None:
        raise InputError(f"{path} is not text.", "save it as UTF-8.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n"), match.encoding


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
