"""Uploads the complete files that have changed in a folder as one save, without their secrets."""

import hashlib
import io
import math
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
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO
from urllib.parse import quote

from kiln.checkpoints import digest_of, recorded_digest
from kiln.errors import InputError, KilnError
from kiln.run_files import EVENTS, FRESH, LOG, STUDY_STORE, SYNC_WORK
from kiln.rundir.completeness import File, Files, checkpoint_of, is_aside, is_log, is_output, is_weights, may_hold_state
from kiln.rundir.folder import record_upload_rate
from kiln.rundir.records import RunRecord
from kiln.rundir.secrets import SHORTEST_IN_A_LOG, Secrets, Span
from kiln.storage import PART_BYTES, Bucket, ObjectMissingError, Unreachable
from kiln.sync.manifest import Archive, Entries, Entry, Manifest, Save, SyncState, files_of, prefix_of

OUTGOING = "outgoing-"
_OBJECTS_AT_ONCE = 8
_FEWEST_TO_PACK, _LARGEST_TO_PACK = 200, 2**18
"""A request takes as long as thousands of small files take to read. A few stay objects that any client can fetch."""
_BLOCK_BYTES = 2**22
_LONGEST_KEY = 200

_SECONDS_BETWEEN_LOGS = 60
_TRIES = 10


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
                path: self._snapshot(path, files[path], work and work / str(n), is_last)
                for n, path in enumerate(single)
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

    def _snapshot(self, path: str, file: File, held: Path | None, is_last: bool) -> Path:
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
    (_fix_record_checksums if "tfevents" in path else _fix_archive_checksums)(file, spans)


def _fix_record_checksums(file: IO[bytes], spans: list[Span]) -> None:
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


def _fix_archive_checksums(file: IO[bytes], spans: list[Span]) -> None:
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


class SyncConflictError(KilnError):
    """The bucket cannot take this folder's files. Retrying does not help."""


class _NewerSaveExists(Exception):
    """Another machine has come further with the same run."""


class Pusher:
    def __init__(
        self, record: RunRecord, bucket: Bucket, state: SyncState, secrets: Secrets, on_bytes: Callable[[int], None]
    ) -> None:
        self._record, self.bucket, self.state = record, bucket, state
        self.uploader = Uploader(record.path, secrets, on_bytes)
        self._archive: Archive | None = None
        self._logs_due_at = -math.inf
        self.waits_for_fresh = False
        """The earlier run is still in the folder, and must not be taken for the new one."""
        self.step_ahead: int | None = None
        """Of a newer save from another machine."""
        self.prune_error: str | None = None

    def push(self, *, is_last: bool = False) -> None:
        """`is_last` says that nothing writes any more. Then every file is in the bucket afterwards, or it raises."""
        for _ in range(_TRIES):
            if not self._record.exists() or (self.waits_for_fresh and not self.state.has_started_over(self._record)):
                return
            self.waits_for_fresh, self.step_ahead = False, None
            with suppress(FolderChanged):
                with suppress(_NewerSaveExists):
                    self._push(is_last)
                break
        else:
            raise KilnError(f"the files in {self._record.path} keep changing during their upload.", "")
        for path, why in self.uploader.unreadable.items() if is_last else ():
            if os.path.lexists(self._record.path / path):
                raise SyncConflictError(f"{path} cannot be uploaded: {why}.", "make it readable, and run this again.")

    def _push(self, is_last: bool) -> None:
        record, began, stamp = self._record, time.monotonic(), self._record.stamp()
        is_finished, identity, fresh = record.is_finished(), record.identity(), record.folder.read(FRESH)
        is_new = self.state.has_started_over(record)
        base = Manifest(kind=record.kind) if is_new else self.state.base
        files = record.files(base.files)
        saved, unfinished = (
            self._still_saved(base.files, files, is_last),
            self._still_saved(base.unfinished, files, is_last),
        )
        is_last |= is_finished
        changed = {path for path, file in files.items() if path not in saved or saved[path].file != file}
        # A pull has put these into unfinished/.
        pulled = {entry.file for entry in unfinished.values()}
        changed -= {path for path in changed if is_aside(path) and files[path] in pulled}
        logs = set(filter(is_log, changed))
        work = record.complete_files(changed - logs, files, files_of(saved), is_over=is_last)
        work = _without_dangling_links(work, files, {*saved, *logs})
        incomplete = {path for path in changed - logs - work if is_last and not files[path].link}
        incomplete -= {path for path, entry in unfinished.items() if files.get(path) == entry.file}
        keeps_deleted = record.keeps_deleted and not (is_finished or base.finished)
        kept = _still_needed(saved, files, work) if keeps_deleted else saved.keys() & files.keys()
        is_due = is_last or began > self._logs_due_at
        if base.finished and is_finished:  # deleting a finished run's files here does not change the run
            has_news = bool(work or incomplete or logs - {LOG})
        else:
            has_news = bool(work or incomplete or (is_due and (logs or kept != base.files.keys())))
        if not has_news:
            if not is_new and any(entry != base.files[path] for path, entry in saved.items()):
                self.state = replace(self.state, base=replace(base, files=base.files | saved)).write(record)
            return

        new = work | {path for path in logs if is_due or path == EVENTS or files[path].size < PART_BYTES}
        manifest = Manifest(kind=record.kind, identity=identity, step=record.step_in(kept | new), finished=is_finished)
        own = prefix_of(self.state.generation)
        replaced = {
            path: entry.file
            for path, entry in saved.items()
            if entry.key.startswith(own) and (path in new or path not in kept)
        }
        destroys = record.destroys(replaced, work)
        generation = self._generation_for(manifest, is_new=is_new, destroys=destroys)
        if is_finished:  # so that it needs no object of an earlier generation, which the user may delete
            new |= {path for path in kept - changed if not saved[path].key.startswith(prefix_of(generation))}

        def require_same() -> None:
            if record.stamp() != stamp:
                raise FolderChanged

        wanted = {path: files[path] for path in new | incomplete}
        sent = self.uploader.upload(self.bucket, prefix_of(generation), wanted, require_same, is_last=is_last)
        if self._generation_for(manifest, is_new=is_new, destroys=destroys) != generation:
            self.uploader.sent = {}
            raise FolderChanged
        manifest = replace(
            manifest,
            origin=base.origin if self.state.seen and not is_new else generation,
            files={path: saved[path] for path in kept} | {path: sent[path] for path in new & sent.keys()},
            unfinished={path: entry for path, entry in unfinished.items() if path not in work}
            | {path: sent[path] for path in incomplete & sent.keys()},
        )
        if manifest != base:
            self._commit(replace(self.state, generation=generation, fresh=fresh, is_restored=False), manifest)
        seconds = time.monotonic() - began
        if is_due:
            self._logs_due_at = time.monotonic() + max(_SECONDS_BETWEEN_LOGS, 0 if work else 10 * seconds)
        if sent_bytes := sum(files[path].size for path in work if may_hold_state(path)):
            record_upload_rate(record.folder, sent_bytes, seconds)

    def _still_saved(self, entries: Entries, files: Files, is_last: bool) -> Entries:
        """A file that was written again as it was has not changed. At the end, the bucket is asked what it has lost."""
        if is_last and entries:
            with suppress(Unreachable, InputError):  # what was uploaded counts while the bucket is down
                archive = self._refreshed()
                entries = _without(entries, [path for path, entry in entries.items() if not archive.holds(entry)])
        same = {}
        for path, entry in entries.items():
            file = files.get(path)
            if file and file != entry.file and not file.link and file.size == entry.bytes < PART_BYTES:
                with suppress(OSError):
                    if digest_of(self._record.path / path) == entry.sha256:
                        same[path] = entry._replace(size=file.size, mtime_ns=file.mtime_ns)
        return entries | same

    def _generation_for(self, manifest: Manifest, *, is_new: bool, destroys: bool) -> int:
        archive, state = self._refreshed(), self.state
        if is_new:
            return max(archive.last_generation, state.generation if state.seen else 0) + 1
        generation = state.generation
        is_closed = state.seen and (state.base.is_final or state.base.identity != manifest.identity)
        if is_closed or (destroys and self._may_write_to(archive, generation, manifest)):
            generation += 1
        return generation if self._may_write_to(archive, generation, manifest) else archive.last_generation + 1

    def _may_write_to(self, archive: Archive, generation: int, manifest: Manifest) -> bool:
        """False if this run has finished beside another machine, and needs a generation of its own."""
        state, address = self.state, self.bucket.address
        for save in archive.saves_of(generation)[-1:]:
            with suppress(ObjectMissingError):
                if save.key == state.seen or (save.writer == state.writer and not archive.manifest(save).finished):
                    return True
                theirs = archive.manifest(save)
                if (
                    theirs.kind == manifest.kind
                    and not theirs.finished
                    and (theirs.step == 0 or theirs.work() == state.base.work())
                ):
                    return True
                if (theirs.kind, theirs.identity) != (manifest.kind, manifest.identity):
                    cause = f"{address} now holds a different run, from another machine."
                    raise SyncConflictError(cause, "stop this run, and resume it with another --sync URL.")
                if manifest.finished:
                    return False
                if manifest.step is None:
                    cause = f"another machine has uploaded newer files to {address}, so this one does not."
                    raise SyncConflictError(
                        cause, "stop one of the two runs. The same command resumes from the bucket's files."
                    )
                if theirs.position >= manifest.position:
                    self.step_ahead = theirs.step
                    raise _NewerSaveExists
        return True

    def _commit(self, state: SyncState, manifest: Manifest) -> None:
        assert self._archive
        archive, earlier, self.uploader.sent = self._archive, self.state.base, {}
        if lost := [path for path, entry in (manifest.unfinished | manifest.files).items() if not archive.holds(entry)]:
            base = replace(earlier, files=_without(earlier.files, lost), unfinished=_without(earlier.unfinished, lost))
            if base == earlier:
                raise KilnError(f"{self.bucket.address} does not list {lost[0]} after it was uploaded.", "")
            self.state = replace(self.state, base=base)
            raise FolderChanged
        number = max([0, *(save.number for save in archive.saves_of(state.generation))]) + 1
        archive.write(save := Save.new(state.generation, number, state.writer), manifest)
        self.state = replace(state, seen=save.key, base=manifest).write(self._record)
        with suppress(KilnError):  # the next upload tidies up
            try:
                archive.prune(save, manifest, has_new_work=manifest.checkpoints() != earlier.checkpoints())
            except InputError as refusal:
                self.prune_error = refusal.cause

    def _refreshed(self) -> Archive:
        if self._archive and self._archive.bucket is self.bucket:
            self._archive.refresh()
        else:
            self._archive = Archive(self.bucket)
        return self._archive


def _still_needed(saved: Entries, files: Files, new: Collection[str]) -> set[str]:
    """A job deletes an old checkpoint before the new one is uploaded. So it stays, until another takes its place."""

    def place_of(path: str) -> tuple[str, bool] | None:
        if checkpoint := checkpoint_of(path):
            return os.path.split(checkpoint)[0], True
        return (os.path.split(path)[0], False) if is_weights(path) else None

    deleted = saved.keys() - files.keys()
    taken = {None, *map(place_of, new if deleted else ())}
    # A checkpoint that is being deleted does not stay in part.
    partial = set(map(checkpoint_of, files if deleted else ())) - {None, *map(checkpoint_of, new if deleted else ())}
    return saved.keys() - {path for path in deleted if checkpoint_of(path) not in partial and place_of(path) in taken}


def _without_dangling_links(new: set[str], files: Files, saved: set[str]) -> set[str]:
    """A link such as last.ckpt waits for what it points to."""
    links = {path: os.path.normpath(Path(path).parent / link) for path in new if (link := files[path].link)}
    known = {str(each) for path in (new | saved if links else ()) for each in (path, *Path(path).parents)}
    return new - {path for path, target in links.items() if target not in known}


def _without(entries: Entries, paths: Collection[str]) -> Entries:
    units = {checkpoint_of(path) or path for path in paths}
    return (
        {path: entry for path, entry in entries.items() if (checkpoint_of(path) or path) not in units}
        if units
        else entries
    )
