"""A job's use of its bucket, from the first download to the last upload, in a process of its own.

Hashing and outages then never delay a training step, and a supervisor can always stop it.
"""

import json
import math
import os
import queue
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kiln.checkpoints import digest_of
from kiln.errors import Finding, InputError, KilnError, print_stderr, size
from kiln.migrations.buckets import lists_every_upload
from kiln.observe.forwarding import send_to_parent
from kiln.run_files import SYNC_WORK, SYNCED_FILES
from kiln.rundir.completeness import File, is_output, superseded
from kiln.rundir.records import KINDS, RunRecord
from kiln.rundir.secrets import Secrets
from kiln.settings import Settings
from kiln.settings.value_types import Address, seconds_of
from kiln.signals import ignore_stop_signals
from kiln.storage import Bucket, Unreachable
from kiln.sync.manifest import Archive, SyncState
from kiln.sync.push import OUTGOING, Pusher, SyncConflictError
from kiln.sync.restore import repair, restore
from kiln.system import isolation

_POLL_SECONDS, _LONGEST_PAUSE, _SECONDS_BETWEEN_LINES = 0.5, 30, 30
_SHARE_OF_A_CPU = 0.005
_ERRORS = {each.__name__: each for each in (KilnError, InputError, SyncConflictError)}


class Sync:
    """What the process does. Call `catch_up` first, with the folder claimed."""

    def __init__(
        self, record: RunRecord, bucket: Bucket, secrets: Secrets, on_bytes: Callable[[int], None] = lambda count: None
    ) -> None:
        self._record, self._stored = record, SyncState.of(record, bucket.address)
        self.pusher = Pusher(record, bucket, self._stored or SyncState.new(record, bucket.address), secrets, on_bytes)
        self._has_caught_up, self._warned = False, set[str]()

    def catch_up(self, *, fresh: bool = False, allow_changes: bool = False) -> bool:
        """Returns whether the job had finished here, with its result not yet uploaded."""
        record, pusher, stored = self._record, self.pusher, self._stored
        for left in (record.path / SYNC_WORK).glob(f"{OUTGOING}*"):
            shutil.rmtree(left, ignore_errors=True)
        is_unsent = bool(stored) and record.is_finished() and self._is_changed(record.status_file)
        try:
            require_writable(pusher.bucket)
        except Unreachable as error:
            # An empty folder might repeat paid work that is already in the bucket.
            if fresh or not self._can_start_alone():
                raise
            _warn(error.cause, "the run resumes from this machine's files.")
        else:
            if is_unsent or (fresh and stored and stored.seen):  # before its files make room for others
                with suppress(*(SyncConflictError,) if fresh else ()):
                    self.push(is_last=True)
            if not (fresh or pusher.state.has_started_over(record)):
                record.drop_damaged()
                archive, state = Archive(pusher.bucket), pusher.state if stored else None
                pusher.state = restore(record, archive, archive.saves, state, allow_changes=allow_changes)
        pusher.state, pusher.waits_for_fresh = pusher.state.for_new_start().write(record), fresh
        self._has_caught_up = True
        return is_unsent

    def repair(self) -> None:
        repair(self._record, Archive(self.pusher.bucket), self.pusher.state)

    def push(self, *, is_last: bool) -> str | None:
        """Returns what the bucket now has."""
        pusher, address = self.pusher, self.pusher.bucket.address
        if not (self._has_caught_up or self._stored):
            if any(not is_output(path) for path in self._record.files()) and self._record.exists():
                raise SyncConflictError(
                    f"this folder has not been synced with {address}.", "run the same command again."
                )
            return None
        if pusher.state.is_incomplete:
            return None
        if not (self._record.path / SYNC_WORK / SYNCED_FILES).exists() and self._record.exists():
            pusher.state.write(self._record)  # the command has cleared its folder
        pusher.push(is_last=is_last)
        if pusher.step_ahead is not None:
            cause = (
                f"another machine has uploaded a newer save to {address} (step {pusher.step_ahead:,}), which is kept."
            )
            self._warn_once("ahead", cause, "stop one of the two runs. The same command resumes from the newer save.")
        if pusher.prune_error:
            cause = f"old saves cannot be deleted: {pusher.prune_error}"
            self._warn_once("prune", cause, "give the credentials permission to delete objects.")
        for path in sorted(pusher.uploader.masked)[:1]:
            cause = f"{path} holds a secret, which is masked in the bucket's copy."
            self._warn_once("masked", cause, "keep secrets out of the files that the job writes.")
        base = pusher.state.base
        if pusher.step_ahead is not None or not is_last or not base.files or base.step == 0:
            return None
        if base.step:
            return f"step {base.step:,}"
        has = f"{len(base.files):,} files, {size(sum(entry.bytes for entry in base.files.values()))}"
        return (
            f"{has}; and apart from them {len(base.unfinished):,} that are half-written or old"
            if base.unfinished
            else has
        )

    def _is_changed(self, name: str) -> bool:
        entry, path = self.pusher.state.base.files.get(name), self._record.path / name
        if not entry:
            return lists_every_upload(self.pusher.state.base.format)
        return entry.file != File.at(path) and entry.sha256 != digest_of(path)

    def _can_start_alone(self) -> bool:
        """Whether it has been synced before, and lacks no checkpoint that the bucket has."""
        if not (state := self._stored) or not state.seen or state.is_incomplete:
            return False
        files = self._record.files(state.base.files)
        deleted = state.base.checkpoints().keys() - files.keys() if self._record.keeps_deleted else set()
        return self._record.step_in(files) != 0 and not deleted - superseded(deleted, files)

    def _warn_once(self, kind: str, cause: str, fix: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _warn(cause, fix)


def require_writable(bucket: Bucket) -> None:
    bucket.write(name := f".kiln-probe-{secrets.token_hex(4)}", b"?")
    with suppress(InputError):  # credentials without delete permission are enough to sync
        bucket.delete(name)


def serve(kind: str, folder: str, address: str) -> None:
    """Answers the requests on standard input, and between them uploads. Exits when its parent does."""
    ignore_stop_signals()
    requests: queue.Queue[dict[str, Any]] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(json.loads(line))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    given, sync, pause, has_failed = requests.get(), None, None, False
    while True:
        request, cpu_before = {}, time.thread_time()
        with suppress(queue.Empty):
            request = requests.get(timeout=pause)
        try:
            sync = sync or Sync(
                KINDS[kind](Path(folder)),
                Bucket(Address(address)),
                Secrets(given["words"], os.environ, given["script"]),
                lambda count: send_to_parent(sent=count),
            )
            if has_failed:  # a new client picks up credentials that were fixed in ~/.aws
                sync.pusher.bucket = Bucket(Address(address))
            before = sync.pusher.state
            result = getattr(sync, request["call"])(**request["with"]) if request else sync.push(is_last=False)
        except Exception as error:
            known = error if isinstance(error, KilnError) else KilnError(f"cannot sync with {address}: {error}.", "")
            if request:
                send_to_parent(
                    error=next(name for name, each in reversed(_ERRORS.items()) if isinstance(known, each)),
                    cause=known.cause,
                    fix=known.fix,
                )
            elif not has_failed:
                _warn(
                    known.cause,
                    known.fix
                    if isinstance(known, SyncConflictError)
                    else "the run continues, and the upload is retried.",
                )
            has_failed, pause = True, pause and min(2 * pause, _LONGEST_PAUSE)
        else:
            if has_failed and sync.pusher.state is not before:
                print_stderr(f"uploads to {address} work again")
                has_failed = False
            if request:
                send_to_parent(result=result)
            # Looking through a folder of very many files must not take a CPU from the training.
            idle = 0 if sync.pusher.state is not before else (time.thread_time() - cpu_before) / _SHARE_OF_A_CPU
            # One slow look is no reason for a long pause, in which checkpoints would wait.
            pause = max(_POLL_SECONDS, min(idle, 1.5 * (pause or 0), _LONGEST_PAUSE))
        if request.get("call") == "push":
            pause = None


class SyncProcess:
    """The job's side."""

    def __init__(self, record: RunRecord, address: Address, words: Sequence[str] = (), script: str = "") -> None:
        """`words` and `script` are a command's, and may hold secrets."""
        self._address, self._answers = address, queue.Queue[dict[str, Any] | None]()
        self._moved_at, self._sent = time.monotonic(), 0
        self._child = isolation.start(f"{__name__}:serve", record.kind, str(record.path), address, is_shown=True)
        threading.Thread(target=self._listen, name="kiln-sync", daemon=True).start()
        self._write({"words": list(words), "script": script})  # not as arguments, which `ps` would show

    def catch_up(self, *, fresh: bool, allow_changes: bool) -> bool:
        return bool(self._call("catch_up", math.inf, fresh=fresh, allow_changes=allow_changes))

    def repair(self) -> None:
        with suppress(KilnError):
            self._call("repair", math.inf)

    def finish(self, timeout: float, *, retry: bool) -> None:
        """Waits as long as the upload makes progress. Raises unless the bucket has every file."""
        self._moved_at, pause = time.monotonic(), _POLL_SECONDS
        while True:
            try:
                if has := self._call("push", timeout, is_last=True):
                    print_stderr(f"{self._address} has {has}")
                return
            except KilnError as error:
                is_hopeless = isinstance(error, SyncConflictError) or self._child.poll() is not None
                if is_hopeless or not retry or time.monotonic() + pause - self._moved_at > timeout:
                    raise
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        with suppress(OSError):
            assert self._child.stdin
            self._child.stdin.close()

    def _call(self, name: str, timeout: float, **arguments: object) -> Any:
        self._write({"call": name, "with": arguments})
        line_at, sent_before = time.monotonic() + 2, self._sent
        while time.monotonic() - self._moved_at < timeout:
            with suppress(queue.Empty):
                if (answer := self._answers.get(timeout=0.1)) is None:
                    self._answers.put(None)
                    raise KilnError("the uploader has died.", "run the same command again.")
                if "error" in answer:
                    raise _ERRORS[answer["error"]](answer["cause"], answer["fix"])
                return answer["result"]
            if time.monotonic() > line_at and self._sent > sent_before:
                print_stderr(f"uploading to {self._address}: {self._sent / 2**20:,.0f} MB so far; Ctrl-C cancels")
                line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
        self.close()
        raise KilnError(f"the upload to {self._address} has made no progress for {timeout:g} s.", "")

    def _write(self, request: dict[str, Any]) -> None:
        with suppress(OSError, ValueError):
            print(json.dumps(request), file=self._child.stdin, flush=True)

    def _listen(self) -> None:
        assert self._child.stdout
        with self._child.stdout:
            for line in self._child.stdout:
                with suppress(ValueError, TypeError):  # a library's own output
                    if "sent" in (news := json.loads(line)):
                        self._moved_at, self._sent = time.monotonic(), self._sent + news["sent"]
                    elif {"result", "error"} & news.keys():
                        self._answers.put(news)
        self._answers.put(None)


def finish_upload(sync: SyncProcess, record: RunRecord, settings: Settings) -> KilnError | None:
    """A job that has finished keeps trying. Returns the failure."""
    try:
        sync.finish(seconds_of(settings.sync_timeout), retry=record.is_finished())
    except KilnError as error:
        return KilnError(
            f"the run's latest state is only in {record.path}: {error.cause}",
            "keep this machine's disk; the same command uploads it.",
        )
    return None


def _warn(cause: str, fix: str) -> None:
    print_stderr(Finding("sync", "warning", cause, fix))
