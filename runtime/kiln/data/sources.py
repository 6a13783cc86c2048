"""Keeps a local copy of a dataset that is in an archive, on the Hub or in object storage. Imports no torch."""

import errno
import glob
import hashlib
import json
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kiln.console import phase
from kiln.data import tables
from kiln.data.discovery import DataPaths, find_data, require_one_subset
from kiln.data.files import STAGED, SUFFIXES, cache_folder, cached, drop_unused, entries_of, hold, key_of, locked
from kiln.data.spec import DataSpec
from kiln.data.tables.text_file import detect_encoding
from kiln.errors import Finding, InputError, KilnError, print_stderr, size
from kiln.run_files import read_json
from kiln.settings import Settings
from kiln.settings.specs import LANGUAGE_MODELING
from kiln.settings.value_types import Address, HubAddress, sources_in
from kiln.storage import Bucket, Download, Unreachable, below, download, endpoint, is_copied

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_EXPANSION, ALWAYS_ALLOWED = 100, 2**30
"""An archive may unpack to this many times its size, or to this many bytes if that is more."""
_BLOCK = 4096
_LONGEST_HEADER = 2**20
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, NotImplementedError, ValueError)
_BY_HAND = "if you trust it, unpack it yourself, and pass the folder."

_TIMEOUT_SECONDS = 10
_SUFFIXES = (*(suffix for suffix in tables.SUFFIXES if suffix != ".md"), *SUFFIXES, *ARCHIVE_SUFFIXES)
_MIRROR = "set HF_ENDPOINT to a mirror that this machine reaches, such as https://hf-mirror.com."

_STAGED = "KILN_STAGED"
"""Lists the copies that this command has already synced, so that its ranks and trials skip the sync."""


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


def downloaded(address: HubAddress, cache: Path, *, refresh: bool = True) -> Path:
    """The file or folder at that address. Without `refresh`, or without the hub, an earlier download will do."""
    if not find_spec("huggingface_hub"):
        raise InputError("hf:// needs huggingface-hub, which is not installed.", "pip install huggingface-hub")
    note = cache / f"hub-{hashlib.sha256(address.encode()).hexdigest()[:16]}.json"
    with locked(cache, f"{note.stem}.lock"):
        earlier = Path(path) if (path := read_json(note).get("path")) and Path(path).exists() else None
        if earlier and not refresh:
            return earlier
        try:
            found = _download(address)
        except KilnError as error:
            if not earlier or isinstance(error, InputError):
                raise
            print_stderr(Finding("data", "warning", error.cause, "the copy on this machine is used."))
            return earlier
        note.write_text(json.dumps({"path": str(found)}))
        return found


def _download(address: HubAddress) -> Path:
    import huggingface_hub as hub

    repository, revision, inside = address.parts
    try:
        info = hub.HfApi(hub.constants.ENDPOINT).dataset_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
        names = _data_files(address, [file.rfilename for file in info.siblings or ()])
        below = f"{glob.escape(inside)}/" if inside else ""
        patterns = [glob.escape(inside)] if inside in names else [f"{below}*{Path(name).suffix}" for name in names]
        options = {"repo_type": "dataset", "revision": info.sha, "allow_patterns": sorted(set(patterns))}
        # It lets its downloads end before it passes on an exception, so a stop signal must find this thread elsewhere.
        pool = ThreadPoolExecutor(1)
        download = pool.submit(lambda: hub.snapshot_download(repository, **options))  # type: ignore[call-overload]
        pool.shutdown(wait=False)
        with phase(f"downloading {address}"):
            return Path(download.result(), inside)
    except KilnError:
        raise
    except Exception as error:  # the types depend on which HTTP library this version of the client uses
        raise _explain(error, address, re.sub(r"//[^/]*@", "//", hub.constants.ENDPOINT)) from None


def _data_files(address: HubAddress, listed: list[str]) -> list[str]:
    inside = address.parts[2]
    below = [name for name in listed if not inside or f"{name}/".startswith(f"{inside}/")]
    if not below:
        tops = ", ".join(sorted({name.partition("/")[0] for name in listed})[:10])
        raise InputError(f"there is nothing at {address}.", f"check the path; the dataset has {tops}.")
    if not (names := [name for name in below if name.lower().endswith(_SUFFIXES) or name == inside]):
        cause = f"{address} has no files that can be read, only such as {below[-1]}."
        raise InputError(cause, "add @refs/convert/parquet after the dataset's name, for the hub's Parquet copy.")
    require_one_subset(address, [Path(name).relative_to(inside) for name in names])
    return names


def _explain(error: Exception, address: HubAddress, endpoint: str) -> KilnError:
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
        fix = "point HF_HOME at a writable folder with free space."
        return KilnError(f"cannot store {address} in the hub's cache: {error.strerror}.", fix)
    answers = (getattr(link, "response", None) for link in (error, error.__cause__))
    status = next((answer.status_code for answer in answers if answer is not None), None)
    if status in (401, 403, 404):
        fix = "check its name and revision; a gated or private dataset needs HF_TOKEN, and a mirror may lack it."
        return InputError(f"{endpoint} does not give {address} (HTTP {status}).", fix)
    if type(error).__name__ == "OfflineModeIsEnabled":
        return KilnError(f"cannot download {address}: HF_HUB_OFFLINE is set.", "unset it.")
    why = f"HTTP {status}" if status else type(error).__name__
    return KilnError(f"cannot download {address} from {endpoint} ({why}).", _MIRROR)


def data_of(settings: Settings, spec: DataSpec | None = None) -> DataPaths:
    """`spec` is that of a run that is resumed."""
    sources, origins = sources_in(settings.data), {}

    def local(place: Path | Address) -> Path:
        if (copy := local_path(place, settings, spec.encodings if spec else ())) != place:
            origins[copy] = str(place)
        return copy

    places = [local(source.place) for source in sources]
    val, test = (local(place) if place else None for place in (settings.val, settings.test))
    images = settings.images
    if isinstance(images, Path) and not images.exists():
        inside = (places[0] if places[0].is_dir() else places[0].parent) / images  # as in an archive from Kaggle
        images = inside if inside.exists() else images
    images = local(images) if images else None
    says_text = settings.text_column or settings.objective in LANGUAGE_MODELING or (spec and spec.kind == "text")
    is_image_table = True if images or settings.image_column else False if says_text else None
    stored = spec.sources if spec and len(spec.sources) == len(sources) else [None] * len(sources)
    found, separates = [], not spec or spec.separates_splits
    for source, place, own in zip(sources, places, stored, strict=True):
        each = find_data(
            place, val, test, images, is_image_table=is_image_table, stored=own, separates_splits=separates
        )
        found.append(replace(each, source=source._replace(place=place), origins=origins))
    return _mixed(found) if found[1:] else found[0]


def _mixed(found: list[DataPaths]) -> DataPaths:
    """One dataset's own splits would not score the mixture, so they are left unused."""
    first = found[0]
    if other := next((each for each in found if each.kind != first.kind), None):
        cause = f"{first.shown(first.source.place)} and {first.shown(other.source.place)} are different kinds of data."
        raise InputError(cause, "mix text with text, class folders with class folders, or tables of images.")
    own_splits = [each.splits()[name] for each in found for name in ("val", "test") if name in each.detected]
    return replace(
        first,
        val=None if "val" in first.detected else first.val,
        test=None if "test" in first.detected else first.test,
        detected=first.detected - {"val", "test"},
        mixed_in=tuple(found[1:]),
        findings=tuple(finding for each in found for finding in each.findings),
        unused=(*own_splits, *(path for each in found for path in each.unused)),
    )


def local_path(place: Path | Address, settings: Settings, encodings: tuple[str, ...] = ()) -> Path:
    """Downloads and unpacks it, if it needs that."""
    if isinstance(place, HubAddress):
        known = json.loads(os.environ.get(_STAGED) or "[]")
        path = downloaded(place, cache_folder(settings.cache), refresh=place not in known)
        os.environ[_STAGED] = json.dumps(list(dict.fromkeys([*known, place])))
    else:
        path = staged(place, settings.cache) if isinstance(place, Address) else place
    return unpacked(path, cache_folder(settings.cache), settings.encoding, encodings) if is_archive(path) else path


def staged(address: Address, cache: Path | None) -> Path:
    root = (
        Path(os.environ["KILN_STAGING"])
        if not cache and os.environ.get("KILN_STAGING")
        else cache_folder(cache) / STAGED
    )
    home = root / hashlib.sha256(repr((endpoint(), str(address))).encode()).hexdigest()[:16]
    copy, known = below(home / "data", address.name), json.loads(os.environ.get(_STAGED) or "[]")
    if str(copy) in known and (home / "whole").exists():
        return copy
    with locked(
        root, f"{home.name}/lock", lambda: print_stderr(f"waiting for another command that is downloading {address}")
    ):
        hold(home)
        drop_unused(root)
        _update(Bucket(address), copy, home)
    os.environ[_STAGED] = json.dumps([*known, str(copy)])
    return copy


def _update(bucket: Bucket, copy: Path, home: Path) -> None:
    whole = home / "whole"
    try:
        listing = bucket.list()
    except Unreachable as error:
        if not whole.exists():
            raise
        print_stderr(Finding("data", "warning", error.cause, "the copy on this machine is used."))
        return
    if not listing:
        raise InputError(f"there is nothing at {bucket.address}.", "check the address, and its letter case.")
    # Some tools mark a folder with an empty object of its name.
    folders = {name[:end] for name in listing for end, letter in enumerate(name) if letter == "/"}
    if clash := next((name for name in folders if name in listing and listing[name].bytes), None):
        raise InputError(f"{bucket.address}/{clash} is both a file and a folder.", "rename one of them.")
    files = [
        Download(name, listed, below(copy, name) if name else copy)
        for name, listed in listing.items()
        if name not in folders
    ]
    strays = _strays(home / "data", {wanted.target for wanted in files})
    if strays or not all(map(is_copied, files)):
        whole.unlink(missing_ok=True)
        for stray in strays:
            stray.unlink()
            with suppress(OSError):
                os.removedirs(stray.parent)
        download(
            bucket,
            files,
            home / "partial",
            what=bucket.address,
            fix="free some space, or set --cache to a larger disk.",
        )
    whole.touch()


def _strays(top: Path, wanted: set[Path]) -> list[Path]:
    return [path for folder, _, names in os.walk(top) for name in names if (path := Path(folder, name)) not in wanted]
