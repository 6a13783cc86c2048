"""Unpacks a zip or tar archive into the cache, once. Imports no torch."""

import errno
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from kiln.data.cache import cached, hold, key_of
from kiln.data.folders import entries_of
from kiln.errors import InputError, print_stderr
from kiln.system.checks.finding import size
from kiln.utils.encoding import encoding_of
from kiln.utils.phases import phase

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_EXPANSION, ALWAYS_ALLOWED = 100, 2**30
"""An archive may unpack to this many times its size, or to this many bytes if that is more."""
_BLOCK = 4096
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, NotImplementedError, ValueError)
_BY_HAND = "if you trust it, unpack it yourself, and pass the folder."


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], IO[Any] | None]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and os.path.isfile(path)  # noqa: PTH113  (Path's may raise)


def unpacked(archive: Path, cache: Path, encoding: str | None = None) -> Path:
    """The folder with the archive's content, or its only file. `encoding` is that of the names in a zip file."""

    def fill(entry: Path) -> None:
        print_stderr(f"unpacking {archive.name} into {cache}")
        (entry / "files").mkdir()
        with _explained(archive), phase(f"unpacking {archive.name}"):
            _Unpacker(archive, entry / "files").run(encoding)

    hold(entry := cached(cache, key_of([archive.absolute()], "archive", encoding), fill))
    found = entry / "files"
    while found.is_dir() and len(inside := entries_of(found)) == 1:
        found = Path(inside[0].path)
    if found.is_dir() and not inside:
        raise InputError(f"{archive} holds no files.", "check that it is the right archive.")
    return found


class _Unpacker:
    """It makes only folders and regular files, so no link can lead a later member out of the folder."""

    def __init__(self, archive: Path, folder: Path) -> None:
        self._archive, self._folder = archive, folder
        self._limit = max(ALWAYS_ALLOWED, MAX_EXPANSION * archive.stat().st_size)
        self._free, self._total = shutil.disk_usage(folder).free, 0
        self._made: set[Path] = set()

    def run(self, encoding: str | None) -> None:
        if self._archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(self._archive) as opened:
                for member in self._of_zip(opened, encoding):  # zipfile reads no more than a member's stated size
                    self._count(member)
                for member in self._of_zip(opened, encoding):
                    self._write(member)
        else:
            with tarfile.open(self._archive) as tar:
                for member in self._of_tar(tar):
                    self._count(member)
                    self._write(member)

    def _of_zip(self, opened: zipfile.ZipFile, given: str | None) -> Iterator[_Member]:
        # Windows writes names in the local code page, and zipfile decodes them as cp437.
        raw = {each: each.filename.encode("cp437") for each in opened.filelist if _has_unmarked_name(each)}
        encoding = encoding_of(b"\n".join(list(raw.values())[:2000]), given) or "cp437"
        for each in opened.filelist:
            name = (raw[each].decode(encoding, "replace") if each in raw else each.filename).replace("\\", "/")
            if each.flag_bits & _ENCRYPTED:
                raise InputError(f"{self._archive} has a password.", "unpack it yourself, and pass the folder.")
            if stat.S_ISLNK(each.external_attr >> 16):
                raise self._not_a_file(name)
            if not name.endswith("/"):
                yield _Member(name, each.file_size, partial(opened.open, each))

    def _of_tar(self, tar: tarfile.TarFile) -> Iterator[_Member]:
        while each := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header in memory
            if each.islnk() and (earlier := self._target(each.linkname)).is_file():
                yield _Member(each.name, earlier.stat().st_size, partial(earlier.open, "rb"))
            elif each.isfile():
                yield _Member(each.name, each.size, partial(tar.extractfile, each))
            elif not each.isdir():
                raise self._not_a_file(each.name)
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops there in silence
            raise tarfile.ReadError("it is cut off")

    def _count(self, member: _Member) -> None:
        self._target(member.name)
        self._total += max(_BLOCK, member.size)
        if self._total > self._limit:
            cause = f"{self._archive} unpacks to over {size(self._limit)}, which is the limit for its size."
            raise InputError(cause, _BY_HAND)
        if self._total > self._free:
            cause = f"{self._archive} unpacks to over the {size(self._free)} that are free in the cache."
            raise InputError(cause, "free some space, or set --cache to a larger disk.")

    def _write(self, member: _Member) -> None:
        target = self._target(member.name)
        if target.parent not in self._made:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._made.add(target.parent)
        source = member.open()
        assert source
        with source, target.open("wb") as file:
            shutil.copyfileobj(source, file)

    def _target(self, name: str) -> Path:
        if name.startswith("/") or ".." in name.split("/"):
            raise InputError(f"{self._archive} has a file outside its own folder: {name[:200]!r}.", _BY_HAND)
        return self._folder / name

    def _not_a_file(self, name: str) -> InputError:
        cause = f"{self._archive} holds a link or a device: {name[:200]!r}."
        return InputError(cause, f"pack it again with the files themselves (tar --dereference); or, {_BY_HAND}")


def _has_unmarked_name(member: zipfile.ZipInfo) -> bool:
    return not member.flag_bits & _UTF8_NAME and not member.filename.isascii()


@contextmanager
def _explained(archive: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        if isinstance(error, PermissionError):
            raise InputError(f"cannot read {archive}.", f"let user {os.getuid()} read it.") from None
        why = (getattr(error, "strerror", None) or str(error) or "it is cut off").splitlines()[0].rstrip(".:")
        fix = "copy it again if it is incomplete; otherwise unpack it yourself, and pass the folder."
        raise InputError(f"cannot unpack {archive}: {why}.", fix) from None
