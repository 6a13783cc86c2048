"""Turns a folder's files into objects: without their secrets, and many small ones packed together."""

import hashlib
import io
import os
import secrets
import shutil
import sqlite3
import stat
import struct
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO
from urllib.parse import quote

from kiln.checkpoints.directory import digest_of, recorded_digest
from kiln.run_files import STUDY_STORE, SYNC_WORK
from kiln.rundir.secrets import SHORTEST_IN_A_LOG, Secrets, Span
from kiln.rundir.written_files import File, Files, checkpoint_of, is_log, is_output
from kiln.storage.bucket import PART_BYTES, Bucket
from kiln.sync.manifest import Entries, Entry

OUTGOING = "outgoing-"
_OBJECTS_AT_ONCE = 8
_FEWEST_TO_PACK, _LARGEST_TO_PACK = 200, 2**18
"""A request takes as long as thousands of small files take to read. A few stay objects that any client can fetch."""
_BLOCK_BYTES = 2**22
_LONGEST_KEY = 200


class FolderChanged(Exception):
    """The folder has changed under the upload, which starts again."""


class Uploader:
    def __init__(self, folder: Path, secrets: Secrets, on_bytes: Callable[[int], None]) -> None:
        self._folder, self._secrets, self._on_bytes = folder, secrets, on_bytes
        self.sent: dict[tuple[str, File], Entry] = {}
        """Since the last save, so that a retry does not upload them again."""
        self.unreadable: dict[str, str] = {}
        self.masked: set[str] = set()
        self._folder_modes: dict[str, int] = {}

    def upload(
        self, bucket: Bucket, prefix: str, files: Files, require_same: Callable[[], None], *, is_last: bool
    ) -> Entries:
        """Leaves out the files that cannot be read. `require_same` is called once the files are held."""
        missing = {path: file for path, file in files.items() if not file.link and (path, file) not in self.sent}
        self.unreadable = {path: why for path, why in self.unreadable.items() if path not in files}
        small = [path for path, file in missing.items() if file.size < _LARGEST_TO_PACK and not _is_live(path)]
        packs = list(_packs_of(small, missing)) if len(small) >= _FEWEST_TO_PACK else []
        prefix += f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        with ExitStack() as stack:
            work = None
            with suppress(OSError):  # on a full disk, the files are read where they are
                (self._folder / SYNC_WORK).mkdir(exist_ok=True)
                folder = tempfile.TemporaryDirectory(
                    prefix=OUTGOING, dir=self._folder / SYNC_WORK, ignore_cleanup_errors=True
                )
                work = Path(stack.enter_context(folder))
            # Logs come last, so that they are at least as far as the checkpoints.
            single = sorted(missing.keys() - {path for pack in packs for path in pack}, key=is_log)
            held = {
                path: self._hold(path, files[path], work and work / str(n), is_last) for n, path in enumerate(single)
            }
            require_same()
            with ThreadPoolExecutor(_OBJECTS_AT_ONCE) as pool:
                tasks = [
                    pool.submit(self._send, bucket, f"{prefix}/{_as_key(path)}", path, files[path], held[path], work)
                    for path in held
                ]
                tasks += [
                    pool.submit(self._send_pack, bucket, f"{prefix}.pack-{n}", pack) for n, pack in enumerate(packs)
                ]
                try:
                    for task in tasks:
                        task.result()
                finally:
                    pool.shutdown(cancel_futures=True)
        links = {path: Entry(*file) for path, file in files.items() if file.link}
        return links | {path: self.sent[path, file] for path, file in files.items() if (path, file) in self.sent}

    def _hold(self, path: str, file: File, held: Path | None, is_last: bool) -> Path:
        """A hard link survives the file's deletion, and a copy also survives its being overwritten."""
        source = self._folder / path
        with suppress(OSError):  # it cannot be read, or lies on another disk
            if held and path == STUDY_STORE:
                with closing(sqlite3.connect(source)) as database, closing(sqlite3.connect(held)) as copy:
                    database.backup(copy)
                shutil.copystat(source, held)
                return held
            # A copy must leave room for the command's next checkpoint.
            if (
                held
                and (is_log(path) or not (is_last or checkpoint_of(path)))
                and shutil.disk_usage(held.parent).free > 4 * file.size
            ):
                shutil.copy2(source, held)
                if not _is_live(path) and File.at(source) != file:
                    raise FolderChanged
                return held
            if held:
                os.link(source.resolve(), held)
                return held
        return source

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FolderChanged from None
        except OSError as error:
            self.unreadable[path] = error.strerror or str(error)

    def _send(self, bucket: Bucket, key: str, path: str, file: File, held: Path, work: Path | None) -> None:
        with self._reading(path):
            if not _is_live(path) and File.at(held) != file:
                raise FolderChanged
            if held.stat().st_size <= PART_BYTES:
                content, entry = self._read(path, file, held)
                bucket.write(key, content)
                self._on_bytes(len(content))
            else:
                entry = self._send_large(bucket, key, path, file, held, work)
            self.sent[path, file] = entry._replace(key=key)

    def _send_pack(self, bucket: Bucket, key: str, files: Files) -> None:
        pack, entries = bytearray(), {}
        for path, file in files.items():
            with self._reading(path):
                content, entry = self._read(path, file, self._folder / path)
                entries[path, file] = entry._replace(key=key, offset=len(pack))
                pack += content
        bucket.write(key, bytes(pack))
        self._on_bytes(len(pack))
        self.sent |= entries

    def _read(self, path: str, file: File, source: Path) -> tuple[bytes, Entry]:
        with source.open("rb") as opened:
            content, status = opened.read(), os.fstat(opened.fileno())
        if not _is_live(path) and File(status.st_size, status.st_mtime_ns) != file:
            raise FolderChanged
        known, guessed = self._spans_in(path, content, is_whole=True)
        if spans := known + guessed:
            _mask(masked := io.BytesIO(content), spans, path)
            content = masked.getvalue()
            self.masked.add(path)
        sha256 = (not spans and recorded_digest(self._folder, path)) or hashlib.sha256(content).hexdigest()
        is_altered = not is_output(path) and bool({start for start, _ in guessed} - {start for start, _ in known})
        mode = self._mode_of(path, status.st_mode)
        return content, Entry(*file, bytes=len(content), sha256=sha256, mode=mode, is_altered=is_altered)

    def _send_large(self, bucket: Bucket, key: str, path: str, file: File, held: Path, work: Path | None) -> Entry:
        before, mode = File.at(held), self._mode_of(path, held.stat().st_mode)
        with ExitStack() as stack:
            if spans := self._scan(path, source := held):
                copy = stack.enter_context(tempfile.NamedTemporaryFile(dir=work))
                shutil.copyfile(held, source := Path(copy.name))
                _mask(copy, spans, path)
                copy.flush()
                self.masked.add(path)
            recorded = not spans and recorded_digest(self._folder, path)
            # Hashed while it uploads, which mostly waits.
            hashing = stack.enter_context(ThreadPoolExecutor(1)).submit(lambda: recorded or digest_of(source))
            bucket.upload(source, key, self._on_bytes)
            size, sha256 = source.stat().st_size, hashing.result()
        if File.at(held) != before:
            raise FolderChanged
        return Entry(*file, bytes=size, sha256=sha256, mode=mode)

    def _scan(self, path: str, source: Path) -> list[Span]:
        spans, tail, offset = [], b"", 0
        with source.open("rb", buffering=0) as file:
            while block := file.read(_BLOCK_BYTES):
                seam = tail + block[: self._secrets.longest]
                for start, content in ((offset - len(tail), seam), (offset, block)):
                    spans += [(start + a, start + b) for a, b in chain(*self._spans_in(path, content))]
                tail, offset = block[len(block) - self._secrets.longest :], offset + len(block)
        return spans

    def _spans_in(self, path: str, content: bytes, *, is_whole: bool = False) -> tuple[list[Span], list[Span]]:
        """Of known secrets, and of what only looks like one. Weights or a table may hold that by chance."""
        secrets, is_text = self._secrets, is_output(path) and not path.endswith(".json")
        found = secrets.find(content)
        if is_whole or is_log(path):
            found += secrets.find_plain(content, SHORTEST_IN_A_LOG if path.endswith((".log", ".out", ".err")) else None)
        return found, secrets.find_by_shape(content) if is_text or (is_whole and not is_log(path)) else []

    def _mode_of(self, path: str, mode: int) -> int:
        """A file in a private folder comes back as a private file."""
        parent = os.path.split(path)[0]
        if parent and parent not in self._folder_modes:
            self._folder_modes[parent] = self._mode_of(parent, (self._folder / parent).stat().st_mode)
        return stat.S_IMODE(mode) & (0o700 if parent and not self._folder_modes[parent] & 0o011 else 0o777)


def _mask(file: IO[bytes], spans: list[Span], path: str) -> None:
    """With as many characters, so that a pickle or a header stays valid, and with new checksums."""
    for start, end in spans:
        file.seek(start)
        is_number = file.read(end - start).isdigit()  # JSON may have it without quotes
        file.seek(start)
        file.write((b"9" if is_number else b"*") * (end - start))
    (_mend_records if "tfevents" in path else _mend_archive)(file, spans)


def _mend_records(file: IO[bytes], spans: list[Span]) -> None:
    """TensorBoard's: a length, its checksum, the data, and its masked CRC-32C."""
    file.seek(0)
    while len(header := file.read(12)) == 12:
        start, data = file.tell(), file.read(min(struct.unpack("<Q", header[:8])[0], 2**31))
        if any(start <= first < start + len(data) for first, _ in spans):
            crc = 0xFFFFFFFF
            for byte in data:
                crc ^= byte
                for _ in range(8):
                    crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
            crc ^= 0xFFFFFFFF
            file.write(struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF))
        file.seek(start + len(data) + 4)


def _mend_archive(file: IO[bytes], spans: list[Span]) -> None:
    """torch.save's."""
    with suppress(zipfile.BadZipFile, struct.error), zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            file.seek(member.header_offset + 26)
            start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            end = start + member.compress_size
            if member.compress_type == zipfile.ZIP_STORED and any(start <= first < end for first, _ in spans):
                file.seek(start)
                old, new = (struct.pack("<I", crc) for crc in (member.CRC, zlib.crc32(file.read(end - start))))
                # It stands before the data or after it, and in the archive's directory.
                for place, length in ((member.header_offset + 14, 4), (end, 8), (archive.start_dir, -1)):
                    file.seek(place)
                    patched = file.read(length).replace(old, new)
                    file.seek(place)
                    file.write(patched)


def _is_live(path: str) -> bool:
    """Whether it is uploaded as it is at that moment, though it may have changed since it was listed."""
    return is_log(path) or path == STUDY_STORE


def _packs_of(paths: list[str], files: Files) -> Iterator[Files]:
    pack: Files = {}
    total = 0
    for path in paths:
        pack[path], total = files[path], total + files[path].size
        if total > PART_BYTES:
            yield pack
            pack, total = {}, 0
    if pack:
        yield pack


def _as_key(path: str) -> str:
    """Servers and libraries give other characters a meaning, and limit the length. The manifest has the real path."""
    key = "".join(
        each if each.isalnum() or each in "/._=-" else quote(os.fsencode(each), safe="").replace("%", "+")
        for each in path
    )
    return key if len(key.encode()) <= _LONGEST_KEY else hashlib.sha256(os.fsencode(path)).hexdigest()
