"""Writes checkpoints off the training thread, and knows when the next is due."""

import errno
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from kiln.checkpoints.store import Checkpoint, CheckpointStore
from kiln.errors import KilnError
from kiln.observe.events import Checkpointed, Event, Warned
from kiln.settings.value_types import seconds_of
from kiln.utils.phases import phase

_SLOW_DISK_BYTES_PER_SECOND = 100e6
_SECONDS_TO_EXIT = 2


class CheckpointWriter:
    """One at a time, so that memory holds one snapshot. A failure is a warning, and keeps the older checkpoints."""

    def __init__(
        self, store: CheckpointStore, *, every: int | str, keep: int, step: int, tell: Callable[[Event], None]
    ) -> None:
        self.store = store
        self.saved_step = step
        self._every, self._keep, self._tell = every, keep, tell
        self._thread = ThreadPoolExecutor(1, "kiln-checkpoints")
        self._writing: Future[Checkpointed] | None = None
        self._failure: OSError | None = None
        self._seconds: float | None = None
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if isinstance(self._every, int):
            return step % self._every == 0
        return time.monotonic() - self._since >= seconds_of(self._every)

    def seconds_to_stop(self, step_seconds: float, size: int) -> float:
        """Allows for two steps (the next, and a slower one) and two checkpoints (one in progress, and the last)."""
        save_seconds = size / _SLOW_DISK_BYTES_PER_SECOND if self._seconds is None else self._seconds
        return 2 * (step_seconds + save_seconds) + _SECONDS_TO_EXIT

    def begin(self, snapshot: Checkpoint) -> None:
        self.wait()
        self._since = time.monotonic()
        self._writing = self._thread.submit(self._write, snapshot)

    def has_saved(self, step: int) -> bool:
        """Whether that step is on disk, and nothing else is being written. For any thread."""
        if (writing := self._writing) is None:
            return self.saved_step == step and not self._failure
        return writing.done() and not writing.exception() and writing.result().step == step

    def poll(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        if (writing := self._writing) is None:
            return
        with phase("writing a checkpoint"):
            writing.exception()  # waits
        self._writing = None
        try:
            written = writing.result()
        except OSError as error:
            if not self._failure:
                self._tell(
                    Warned(cause=self._cause(error), fix="training continues; free some space for the next one.")
                )
            self._failure = error
        else:
            self.saved_step, self._seconds, self._failure = written.step, written.seconds, None
            self._tell(written)

    def require_saved(self) -> None:
        self.wait()
        if self._failure:
            fix = "free some space, or move the run folder to a larger disk; then run the same command again."
            raise KilnError(self._cause(self._failure), fix)

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()

    def _write(self, snapshot: Checkpoint) -> Checkpointed:
        start = time.monotonic()
        if snapshot.name not in self.store.names():
            self.store.write(snapshot)
        self.store.prune(self._keep)
        return Checkpointed(step=snapshot.step, folder=snapshot.name, seconds=round(time.monotonic() - start, 3))

    def _cause(self, error: OSError) -> str:
        kept = f"the one from step {self.saved_step} is kept" if self.saved_step else "there is no earlier one"
        why = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
        return f"cannot write a checkpoint in {self.store.folder}: {why}; {kept}."
