"""Keeps the files that say which command runs in a folder and when it crashed, even if the command deletes them."""

import signal
import time
from contextlib import ExitStack, suppress
from typing import Any

from kiln.errors import KilnError
from kiln.jobs.command.attempt import PAUSED, Exit
from kiln.jobs.liveness import marked_alive
from kiln.jobs.sync.folder.state import FolderState
from kiln.run_files import COMMAND, EVENTS, JOB
from kiln.rundir.command_folder import SECOND, Attempts, file_system_time, write_command
from kiln.rundir.folder import RunFolder
from kiln.rundir.written_files import command_files, is_log

_SECONDS_TO_DIE = 0.2
_SECONDS_TO_CLEAR = 1


class Records:
    def __init__(self, folder: RunFolder, command: dict[str, Any], sync: str | None, held: ExitStack) -> None:
        self._folder, self._command, self._held = folder, command, held
        self._synced = FolderState.of(folder, sync) if sync else None
        self._intact_at = time.monotonic()
        self.attempts = Attempts.of(folder)

    def started(self) -> None:
        self.attempts = self.attempts.started(self._folder).write(self._folder)
        write_command(self._folder, self._command)
        self._intact_at = time.monotonic()

    def exited(self, exit: Exit, *, is_script: bool) -> None:
        (self._folder.path / EVENTS).touch()  # it dates the crash
        is_orderly = exit.status in (0, PAUSED) or self._has_handled_stop(exit, is_script)
        self.attempts = self.attempts.succeeded() if is_orderly else self.attempts.crashed(self._folder)
        self.attempts.write(self._folder)

    def restore(self, *, is_running: bool) -> bool:
        """Many scripts begin by clearing their output folder. True if this one has."""
        # Not at once: the command may still be deleting the folder, or about to create it.
        if (self._folder.path / COMMAND).exists() or (is_running and not self._folder.path.exists()):
            self._intact_at = time.monotonic()
        elif not is_running or time.monotonic() - self._intact_at > _SECONDS_TO_CLEAR:
            with suppress(OSError, KilnError):
                if not (self._folder.path / JOB).exists():
                    self._held.enter_context(marked_alive(self._folder.path))
                self.attempts.write(self._folder)
                if self._synced and not FolderState.of(self._folder, self._synced.address):
                    self._synced.write(self._folder)
                write_command(self._folder, self._command)
                return True
        return False

    def _has_handled_stop(self, exit: Exit, is_script: bool) -> bool:
        if not exit.is_stopped or exit.status != 128 + (exit.signal_number or signal.SIGTERM):
            return False
        if is_script:
            return not exit.died_of_signal
        if exit.stopped_at is None:
            return False
        # A shell or a launcher has that status either way. Only a child that survived the signal wrote after it.
        after = file_system_time(self._folder) - (time.time() - exit.stopped_at - _SECONDS_TO_DIE) * SECOND
        files = command_files(self._folder.path, self.attempts.since)
        return any(file.mtime_ns > after and not is_log(path) for path, file in files.items())
