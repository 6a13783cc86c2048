"""The command's side of --sync: catch up, upload in the background, and wait for the last upload."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from kiln.errors import KilnError, print_stderr
from kiln.jobs.sync.restore import catch_up, require_writable
from kiln.launch.rank import speaks_for_job
from kiln.ownership import is_study
from kiln.run_files import STUDY
from kiln.rundir.folder import RunFolder, output_dir_of
from kiln.settings import Settings
from kiln.settings.address import Address
from kiln.settings.value_types import seconds_of
from kiln.storage.bucket import Bucket
from kiln.system.checks.finding import Finding
from kiln.system.machine import isolation
from kiln.trainer.stop_signals import Stop
from kiln.utils.heartbeat import heartbeat, tell_done

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def syncing(settings: Settings, node: int = 0) -> Iterator[None]:
    if not settings.sync or not speaks_for_job(node):
        yield
        return
    if settings.dry_run:
        require_writable(Bucket(settings.sync))
        yield
        return
    folder = RunFolder(output_dir_of(settings))
    with Stop().listening(), folder.claimed():
        catch_up(folder, Bucket(settings.sync), fresh=settings.fresh, allow_changes=settings.allow_changes)
    with uploading(folder, settings):
        yield


@contextmanager
def uploading(folder: RunFolder, settings: Settings) -> Iterator[None]:
    """For a folder that has caught up with --sync."""
    if not settings.sync:
        yield
        return
    patience = seconds_of(settings.sync_timeout)
    with closing(_Uploader(folder, settings.sync)) as uploader:
        is_done = False
        try:
            yield
            is_done = (folder.read(STUDY) if is_study(folder.path) else folder.summary()).get("status") == "done"
        finally:
            if failure := uploader.finish(patience, tries_again=is_done):
                cause = f"the run's latest state is only in {folder.path}: {failure}"
                fix = "keep this machine's disk; the same command uploads it."
                if is_done:
                    tell_done()
                    raise KilnError(cause, fix)
                _warn(cause, fix)


class _Uploader:
    def __init__(self, folder: RunFolder, address: Address) -> None:
        self._address = address
        self._child = isolation.start("kiln.jobs.sync.uploader:upload", str(folder.path.absolute()), address)
        self._told: set[str] = set()
        self._failure: str | None = None
        self._last: dict[str, Any] = {}
        self._moved_at, self._sent = time.monotonic(), 0
        self._listener = threading.Thread(target=self._listen, name="kiln-sync", daemon=True)
        self._listener.start()

    def finish(self, patience: float, *, tries_again: bool) -> str | None:
        """Waits as long as the upload makes progress. Returns the cause if it did not finish."""
        with suppress(OSError):
            print(file=self._child.stdin, flush=True)
        self._moved_at, line_at = time.monotonic(), time.monotonic() + 2
        with Stop().listening():
            while "has" not in (last := self._last):
                if not self._listener.is_alive():
                    return "the uploader has died."
                if (last and (last["fix"] or not tries_again)) or time.monotonic() - self._moved_at > patience:
                    return self._failure or f"the upload to {self._address} has made no progress for {patience:g} s."
                if time.monotonic() > line_at:
                    print_stderr(f"uploading to {self._address}: {self._sent / 2**20:,.0f} MB so far; Ctrl-C cancels")
                    line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
                heartbeat()
                time.sleep(0.05)
        if last["has"] and not last.get("ahead"):
            print_stderr(f"{self._address} has {last['has']}")
        return None

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._listener.join(1)
        with suppress(OSError):
            assert self._child.stdin
            self._child.stdin.close()

    def _listen(self) -> None:
        assert self._child.stdout
        with self._child.stdout:
            for line in self._child.stdout:
                with suppress(ValueError, TypeError, KeyError):  # a library's own output
                    self._hear(json.loads(line))

    def _hear(self, news: dict[str, Any]) -> None:
        if "sent" in news:
            self._moved_at, self._sent = time.monotonic(), self._sent + news["sent"]
            return
        if "failure" in news and not self._failure:
            _warn(news["failure"], news["fix"] or "the run continues, and the upload is retried.")
        elif "has" in news and self._failure:
            print_stderr(f"uploads to {self._address} work again")
        self._failure = news.get("failure")
        if news.get("ahead"):
            cause = f"another machine has uploaded a newer save to {self._address} ({news['ahead']}), which is kept."
            self._warn_once("ahead", cause, "stop one of the two runs. The same command resumes from the newer save.")
        if news.get("untidy"):
            self._warn_once(
                "untidy",
                f"old saves cannot be deleted: {news['untidy']}",
                "give the credentials permission to delete objects.",
            )
        for link in news.get("left_out", ()):
            cause = f"{link} is a link that leads out of the run folder, and is not uploaded."
            self._warn_once(link, cause, "if the run needs it, write it into the folder itself.")
        if news["is_last"]:
            self._last = news

    def _warn_once(self, kind: str, cause: str, fix: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            _warn(cause, fix)


def _warn(cause: str, fix: str) -> None:
    print_stderr(Finding("sync", "warning", cause, fix))
