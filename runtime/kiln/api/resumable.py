"""`kiln.Resumable`: checkpoints, resuming and stop signals, for a custom training loop."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from kiln.api.dataloader import TunedLoader
from kiln.api.training import as_python_exit
from kiln.checkpoints.objects import StatefulObjects, device_random_state, set_device_random_state
from kiln.checkpoints.store import Checkpoint, CheckpointStore
from kiln.checkpoints.writer import CheckpointWriter
from kiln.errors import InputError
from kiln.observe.events import Noted
from kiln.observe.stream import Stream
from kiln.observe.terminal import Terminal
from kiln.run_files import CHECKPOINTS
from kiln.rundir.folder import RunFolder
from kiln.settings.resolve import settings_from_keywords
from kiln.signals import Paused, Stopped
from kiln.trainer.distributed import init_strategy
from kiln.trainer.setup.session import stop_for


class Resumable:
    """A context manager that checkpoints a training loop in the folder `out`, and resumes it.

    ```python
    with kiln.Resumable("runs/mine", model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(3):
            for batch in run.batches(loader):
                ...
    ```

    Pass by keyword each object that has a `state_dict`, and any plain dict. They are saved with the random state and
    rank 0's pending gradients: between batches, and when the loop finishes. Entering the context restores the newest
    intact checkpoint. On a stop signal or at `time_limit`, it saves a checkpoint and exits the process.
    `checkpoint_every`, `keep_checkpoints` and `time_limit` are the settings of the same names.
    """

    def __init__(
        self,
        out: str | Path,
        *,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | None = None,
        time_limit: int | str | None = None,
        **objects: Any,
    ) -> None:
        self.step = 0
        """Number of batches that the loop has finished, across resumes."""
        asked = {"checkpoint_every": checkpoint_every, "keep_checkpoints": keep_checkpoints, "time_limit": time_limit}
        self._settings = settings_from_keywords(asked, os.environ)
        self._folder, self._objects, self._strategy = RunFolder(Path(out)), StatefulObjects(objects), init_strategy()
        self._stream = Stream([Terminal(sys.stdout, sys.stderr)] if self._strategy.is_global_zero else [])
        self._stop, self._held = stop_for(self._settings), ExitStack()
        self._epoch, self._batch, self._longest_step = 0, 0, 0.0
        self._random_at_epoch: Any = None
        self._random_at_batch: Any = None
        self._generators_at_epoch: list[torch.Tensor] = []
        self._count, self._count_at_break, self._may_read = 0, 0, False

    def __enter__(self) -> "Resumable":
        with ExitStack() as held:
            store, settings = CheckpointStore(self._folder.path / CHECKPOINTS), self._settings

            def newest() -> Checkpoint | None:
                held.enter_context(self._folder.claimed())
                name = next(store.whole(store.names(), self._stream.emit), None)
                return store.read(name) if name else None

            if checkpoint := self._strategy.run_on_rank_zero(newest):
                self._restore(checkpoint)
            every, keep = settings.checkpoint_every, settings.keep_checkpoints
            self._writer = CheckpointWriter(store, every=every, keep=keep, step=self.step, tell=self._stream.emit)
            for context in (self._stop.listening(), self._stop.deferred(), closing(self._writer)):
                held.enter_context(context)
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._held:
            if error is None:
                if self._batch:  # the loop was left with `break`
                    self._count_at_break = self._count
                    self._next_epoch()
                self._save(wait=True)
        if isinstance(error, Stopped):
            raise as_python_exit(error) from None

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the remaining epochs, counted from 0. After a `break` none remain, unless `count` is raised."""
        self._count = count
        while self._epoch < count and count > self._count_at_break:
            if self._random_at_epoch is None:
                self._random_at_epoch = device_random_state()
            else:
                set_device_random_state(self._random_at_epoch)
            self._may_read = True
            yield self._epoch
            self._next_epoch()

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yields the remaining batches of this epoch. Call it once per epoch, for the training data.

        On a resume, `kiln.loader` jumps to the position. Any other loader is read up to it.
        """
        if not self._may_read:
            fix = "write `for epoch in run.epochs(N):` around it, and read validation data directly."
            raise InputError("run.batches() is for the training data, once in each of run.epochs().", fix)
        self._may_read = False
        own = [getattr(part, "generator", None) for part in (loader, getattr(loader, "sampler", None))]
        generators = [generator for generator in own if isinstance(generator, torch.Generator)]
        for generator, state in zip(generators, self._generators_at_epoch, strict=False):
            generator.set_state(state)
        self._generators_at_epoch = [generator.get_state() for generator in generators]
        if isinstance(loader, TunedLoader):
            batches = loader.from_position(self._epoch, self._batch)
        else:
            batches = iter(loader)
            next(islice(batches, self._batch, self._batch), None)
        if self._batch:
            set_device_random_state(self._random_at_batch or device_random_state())
        since = time.monotonic()
        for batch in batches:
            yield batch
            self.step, self._batch = self.step + 1, self._batch + 1
            self._longest_step = max(self._longest_step * 0.9, time.monotonic() - since)
            self._save_or_stop()
            since = time.monotonic()

    def _save_or_stop(self) -> None:
        self._writer.poll()
        needed = self._writer.seconds_to_stop(self._longest_step, self._objects.size)
        per_rank = self._strategy.all_gather_numbers(
            [self._stop.signal_number, self._stop.is_within(needed), self._writer.is_due(self.step)]
        )
        signal_number, out_of_time, is_due = map(max, zip(*per_rank, strict=True))
        if signal_number or out_of_time:
            self._save(wait=True)
            raise Stopped(int(signal_number)) if signal_number else Paused()
        if is_due:
            self._save(wait=False)

    def _save(self, *, wait: bool) -> None:
        now = device_random_state()
        generators = self._strategy.all_gather(
            [self._random_at_epoch or now, self._generators_at_epoch, now], patient=True
        )
        if self._strategy.is_global_zero:
            self._writer.wait()
            position = {
                "epoch": self._epoch,
                "batch": self._batch,
                "ended_of": self._count_at_break,
                "random": generators,
            }
            self._writer.begin(self._objects.snapshot(self.step, position, ends_epoch=not self._batch))
        self._strategy.run_on_rank_zero(self._writer.require_saved if wait else self._writer.poll)

    def _restore(self, checkpoint: Checkpoint) -> None:
        position = self._objects.restore(checkpoint)
        self.step, self._epoch, self._batch = checkpoint.step, position["epoch"], position["batch"]
        self._count_at_break = position["ended_of"]
        if self._strategy.rank < len(position["random"]):
            self._random_at_epoch, self._generators_at_epoch, self._random_at_batch = position["random"][
                self._strategy.rank
            ]
        self._stream.emit(Noted(message=f"resuming after step {self.step:,}"))

    def _next_epoch(self) -> None:
        self._epoch, self._batch, self._may_read = self._epoch + 1, 0, False
        self._random_at_epoch, self._generators_at_epoch = None, []
