"""Unpacks a zip or tar archive into the cache, once. Imports no torch."""

import errno
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kiln.data.cache import cached, hold, key_of
from kiln.data.folders import entries_of
from kiln.data.tables.text_file import detect_encoding
from kiln.errors import InputError, print_stderr
from kiln.system.checks.finding import size
from kiln.utils.phases import phase

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_EXPANSION, ALWAYS_ALLOWED = 100, 2**30
"""An archive may unpack to this many times its size, or to this many bytes if that is more."""
_BLOCK = 4096
_LONGEST_HEADER = 2**20
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, NotImplementedError, ValueError)
_BY_HAND = "if you trust it, unpack it yourself, and pass the folder."


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and os.path.isfile(path)  # noqa: PTH113  (Path's may raise)


def unpacked(archive: Path, cache: Path, encoding: str | None = None, usual: Sequence[str] = ()) -> Path:
    """The folder with the archive's content, or its only file. The encodings are a layout's, for a zip file's names."""

    def fill(entry: Path) -> None:
        print_stderr(f"unpacking {archive.name} into {cache}")
        (entry / "files").mkdir()
        with _explained(archive), phase(f"unpacking {archive.name}"):
            _Unpacker(archive, entry / "files").run(encoding, usual)

    hold(entry := cached(cache, key_of([archive.absolute()], "archive", encoding, tuple(usual)), fill))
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

    def run(self, encoding: str | None, usual: Sequence[str]) -> None:
        if self._archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(self._archive) as opened:
                self._decode_names(opened, encoding, usual)
                opened.extractall(self._folder, list(self._of_zip(opened)))
        else:
            with _Tar.open(self._archive) as tar:
                tar.extractall(self._folder, self._of_tar(tar), filter="data")

    def _decode_names(self, opened: zipfile.ZipFile, given: str | None, usual: Sequence[str]) -> None:
        """Windows writes names in the local code page, and zipfile decodes them as cp437."""
        raw = {each: each.filename.encode("cp437") for each in opened.filelist if _has_unmarked_name(each)}
        if names := b"\n".join(raw.values()):
            is_unicode = names.decode(errors="ignore").encode() == names and given not in usual
            encoding = (
                "utf_8" if is_unicode else given or detect_encoding(names, f"the names in {self._archive}", usual)
            )
            try:
                for each, name in raw.items():
                    each.filename = name.decode(encoding)
            except (LookupError, UnicodeError):
                raise InputError(
                    f"the names in {self._archive} are not in {encoding}.", "correct --encoding."
                ) from None

    def _of_zip(self, opened: zipfile.ZipFile) -> Iterator[zipfile.ZipInfo]:
        for each in opened.filelist:
            each.filename = each.filename.replace("\\", "/")
            if each.flag_bits & _ENCRYPTED:
                raise InputError(f"{self._archive} has a password.", "unpack it yourself, and pass the folder.")
            if stat.S_ISLNK(each.external_attr >> 16):
                raise self._not_a_file(each.filename)
            if not each.is_dir():
                self._count(each.filename, each.file_size)  # zipfile writes no more than the stated size
                yield each

    def _of_tar(self, tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        while each := tar.next():
            if each.isdir():
                self._count("", 0)
                continue
            earlier = self._target(each.linkname) if each.islnk() else None
            if not (earlier.is_file() if earlier else each.isfile()):
                raise self._not_a_file(each.name)
            self._count(each.name, earlier.stat().st_size if earlier else each.size)
            if earlier != self._target(each.name):  # tar stores a file that it is given twice as a link to itself
                self._target(each.name).unlink(missing_ok=True)  # or the files linked to it would change too
                yield each.replace(mode=0o644, mtime=None, deep=False)  # type: ignore[arg-type]
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops there in silence
            raise tarfile.ReadError("it is cut off")

    def _count(self, name: str, length: int) -> None:
        self._target(name)
        self._total += max(_BLOCK, length)
        if self._total > self._limit:
            cause = f"{self._archive} unpacks to over {size(self._limit)}, which is the limit for its size."
            raise InputError(cause, _BY_HAND)
        if self._total > self._free:
            cause = f"{self._archive} unpacks to over the {size(self._free)} that are free in the cache."
            raise InputError(cause, "free some space, or set --cache to a larger disk.")

    def _target(self, name: str) -> Path:
        if name.startswith("/") or ".." in name.split("/"):
            raise InputError(f"{self._archive} has a file outside its own folder: {name[:200]!r}.", _BY_HAND)
        return self._folder / name

    def _not_a_file(self, name: str) -> InputError:
        cause = f"{self._archive} holds a link or a device: {name[:200]!r}."
        return InputError(cause, f"pack it again with the files themselves (tar --dereference); or, {_BY_HAND}")


class _Tar(tarfile.TarFile):
    """tarfile would read a header of any length into memory, and keep them all."""

    def next(self) -> tarfile.TarInfo | None:
        file: Any = self.fileobj
        self.fileobj = _HeaderReader(file)  # type: ignore[assignment]
        try:
            return super().next()
        finally:
            self.fileobj, self.members, self.pax_headers = file, list[tarfile.TarInfo](), {}


class _HeaderReader:
    def __init__(self, file: Any) -> None:
        self._read, self.seek, self.tell, self._left = file.read, file.seek, file.tell, _LONGEST_HEADER

    def read(self, length: int) -> Any:
        self._left -= length
        if min(length, self._left) < 0:
            raise ValueError(f"a file's header is longer than the limit of {_LONGEST_HEADER:,} bytes")
        return self._read(length)


def _has_unmarked_name(member: zipfile.ZipInfo) -> bool:
    """From Python 3.12, zipfile may have taken the name from an extra field."""
    is_marked = member.flag_bits & _UTF8_NAME or member.filename != member.orig_filename
    return not is_marked and not member.filename.isascii()


@contextmanager
def _explained(archive: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError, RecursionError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        if isinstance(error, PermissionError):
            raise InputError(f"cannot read {archive}.", f"let user {os.getuid()} read it.") from None
        why = (getattr(error, "strerror", None) or str(error) or "it is cut off").splitlines()[0].rstrip(".:")
        fix = "copy it again if it is incomplete; otherwise unpack it yourself, and pass the folder."
        raise InputError(f"cannot unpack {archive}: {why}.", fix) from None
