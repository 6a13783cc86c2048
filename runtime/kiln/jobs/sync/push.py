"""Uploads a folder's newest state, if it is ahead of the bucket."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kiln import run_files as names
from kiln.checkpoints.directory import CheckpointDir, digest_of, sums_in
from kiln.errors import InputError, KilnError
from kiln.jobs.sync.archive import INDEX, Archive, Position, Save, Stage
from kiln.observe.json_text import to_json_text
from kiln.ownership import own_paths, result_paths
from kiln.run_files import CHECKPOINTS, FORMAT, IDENTITY, MODEL, SYNC_WORK
from kiln.rundir.folder import RunFolder
from kiln.rundir.generation import SyncState, identity_digest
from kiln.rundir.upload_rate import record_upload_rate
from kiln.storage.bucket import Bucket, Gone, Unreachable

OUTGOING, _RECEIPT = "outgoing-", "sent.json"
_ALWAYS = (names.SETTINGS, IDENTITY, names.EVENTS, names.MEASUREMENTS, names.MISTAKES, names.WANDB_RUN)
_AT_THE_END = (names.SUMMARY, names.MEMORY_SUMMARY, names.LOG)


class Taken(KilnError):
    """Another run, or something else, writes to the --sync URL. Retrying does not help."""


class Pusher:
    def __init__(self, folder: RunFolder, bucket: Bucket, on_bytes: Callable[[int], None] = lambda count: None) -> None:
        self._folder, self._bucket, self._on_bytes = folder, bucket, on_bytes
        self._settled: Position | None = None
        self._sent: dict[tuple[str, str], dict[str, Any]] = {}
        self.ahead: Save | None = None
        """A newer save from another machine."""
        self.untidy: str | None = None
        """Why old saves could not be deleted."""

    def push(self) -> Position | None:
        """Afterwards the bucket has the position that is returned, or a later one. None if no run is here yet."""
        while sync_state := self._sync_state():
            position = Position.of_folder(self._folder, sync_state.generation)
            if position == self._settled:
                return position
            with tempfile.TemporaryDirectory(prefix=OUTGOING, dir=self._work(), ignore_cleanup_errors=True) as held:
                try:
                    self._hold(position, Path(held))
                except OSError:
                    if self._is_at(sync_state, position):
                        raise
                if self._is_at(sync_state, position):  # or the run has moved on meanwhile
                    self._settle(sync_state, position, Path(held))
                    return position
        return None

    def _settle(self, sync_state: SyncState, position: Position, held: Path) -> None:
        """Uploads and writes a receipt, so that a save that was already uploaded counts while the bucket is down."""
        work, receipt = RunFolder(self._work()), {"of": [sync_state.address, sync_state.identity, *position]}
        try:
            self._send(sync_state, position, held)
        except (Unreachable, InputError):
            if work.read(_RECEIPT).get("of") != receipt["of"]:
                raise
        with suppress(OSError):
            work.write_json(_RECEIPT, receipt)
        self._settled = position

    def _sync_state(self) -> SyncState | None:
        sync_state = SyncState.of(self._folder, self._bucket.address)
        return sync_state if sync_state and sync_state.identity == identity_digest(self._folder) else None

    def _is_at(self, sync_state: SyncState, position: Position) -> bool:
        return self._sync_state() == sync_state and Position.of_folder(self._folder, sync_state.generation) == position

    def _work(self) -> Path:
        (self._folder.path / SYNC_WORK).mkdir(exist_ok=True)
        return self._folder.path / SYNC_WORK

    def _hold(self, position: Position, held: Path) -> None:
        """Hard links keep a checkpoint alive if the run prunes it during the upload."""
        path, checkpoints = self._folder.path, CheckpointDir(self._folder.path / CHECKPOINTS)
        immutable = [f"{CHECKPOINTS}/{name}" for name in {*checkpoints.names()[:1], *checkpoints.by_score()[:1]}]
        immutable += [MODEL, *result_paths(path)] if position.stage == Stage.DONE else []
        for name in immutable:
            if (path / name).is_dir():
                shutil.copytree(path / name, held / name, copy_function=link_or_copy)
            elif (path / name).exists():
                (held / name).parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(path / name, held / name)
        own = {*own_paths(path), names.LOG}
        for name in (*_ALWAYS, *(_AT_THE_END if position.stage >= Stage.ENDED else ())):
            if name in own and (path / name).exists():
                # On a full disk a link still works, and after the end nothing is appended.
                keep = link_or_copy if position.stage >= Stage.ENDED and name != names.LOG else shutil.copyfile
                keep(path / name, held / name)

    def _send(self, sync_state: SyncState, position: Position, held: Path) -> None:
        began, archive = time.monotonic(), Archive(self._bucket, sync_state.damaged)
        self.ahead = next((save for save in archive.saves[-1:] if save.position[:2] > position[:2]), None)
        # A later generation does not block the upload: each generation has its own prefix.
        if own := [save for save in archive.saves if save.position.generation == sync_state.generation]:
            if own[-1].position.step and own[-1].index["identity"] != sync_state.identity:
                cause = f"{self._bucket.address} now holds a different run, from another machine."
                raise Taken(cause, "stop this run, and resume it with another --sync URL.")
            if own[-1].position >= position and own[-1].index["identity"] == sync_state.identity:
                return
            self._sent |= {(path, file["sha256"]): file for path, file in own[-1].index["files"].items()}
        name = position.new_name()
        files = {
            (path := str(file.relative_to(held))): self._upload(file, path, name, archive)
            for file in sorted(held.rglob("*"))
            if file.is_file()
        }
        archive = Archive(self._bucket, sync_state.damaged)
        if not all(map(archive.holds, files.values())):
            raise Gone(
                f"a file in {self._bucket.address} was deleted during the upload.",
                "none is needed: the upload is retried.",
            )
        document = {
            "format": FORMAT,
            "identity": sync_state.identity,
            "facts": RunFolder(held).read(IDENTITY),
            "files": files,
        }
        self._bucket.write(f"{name}/{INDEX}", to_json_text(document, indent=1).encode())
        if sent := sum(file["bytes"] for file in files.values() if file["key"].startswith(f"{name}/{CHECKPOINTS}/")):
            record_upload_rate(self._folder, sent, time.monotonic() - began)
        with suppress(KilnError, IndexError):  # the next upload tidies up
            try:
                Archive(self._bucket, sync_state.damaged).prune(sync_state.generation, str(sync_state.identity))
            except InputError as refusal:
                self.untidy = refusal.cause

    def _upload(self, file: Path, path: str, save: str, archive: Archive) -> dict[str, Any]:
        in_checkpoint = path.startswith(f"{CHECKPOINTS}/")
        # Use the checksum from when the file was written, so that corruption on this disk is detected.
        sha256 = (in_checkpoint and sums_in(file.parent).get(file.name)) or digest_of(file)
        known = self._sent.get((path, sha256)) if in_checkpoint else None
        if known and archive.holds(known) and known["key"].partition("/")[0] == save.partition("/")[0]:
            return known
        self._bucket.upload(file, f"{save}/{path}", self._on_bytes)
        self._sent[path, sha256] = {"key": f"{save}/{path}", "bytes": file.stat().st_size, "sha256": sha256}
        return self._sent[path, sha256]


def cause_of(error: Exception, address: str) -> str:
    return error.cause if isinstance(error, KilnError) else f"cannot upload to {address}: {error}."


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        shutil.copyfile(source, target)
