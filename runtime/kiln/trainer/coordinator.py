"""What the ranks agree on before each batch: its total weight, and whether to save a checkpoint or stop."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kiln.data.loading.batch import Batch
from kiln.data.loading.source import Unreadable
from kiln.data.splits import require_few_skipped
from kiln.errors import InputError
from kiln.launch.outcome import heartbeat
from kiln.signals import Paused, Stopped, StopSignal
from kiln.trainer.checkpoint_manager import CheckpointManager
from kiln.trainer.engine import Engine
from kiln.trainer.metrics_logger import MetricsLogger
from kiln.utils.phases import phase


class _RankStatus(NamedTuple):
    """What one rank contributes to the decision."""

    weight: float
    samples: float
    tokens: float
    unreadable: float
    diverged: float
    signal: float
    out_of_time: float
    should_checkpoint: float
    seconds_since_validation: float


class StepCoordinator:
    def __init__(
        self,
        engine: Engine,
        log: MetricsLogger,
        checkpointer: CheckpointManager,
        stop: StopSignal,
        *,
        max_skipped: float,
        seconds_to_upload: Callable[[int], float] | None = None,
    ) -> None:
        """`seconds_to_upload` takes a checkpoint's size, and gives 0 until one has been sent."""
        self.should_checkpoint = False
        """Whether to save a checkpoint after the next step."""
        self.seconds_since_validation = 0.0
        """Of training, by rank 0's clock."""
        self.saves_to_stop = True
        """False once the model holds the kept weights, which are not those of the last step."""
        self._strategy, self._log, self._checkpointer, self._stop = engine.strategy, log, checkpointer, stop
        self._max_skipped, self._seconds_to_upload = max_skipped, seconds_to_upload
        self._first_step = log.state.steps + 1
        task = engine.task
        self._skipped_before = task.selection.skipped if task.selection else 0
        datasets = (task.train_set, task.val_set, task.test_set)
        self._samples = sum(len(each) for each in datasets if each is not None) + self._skipped_before

    def before_step(self, batch: Batch) -> Batch:
        """The batch with the totals of all ranks. If the run is to stop, it saves and raises."""
        heartbeat()
        self._checkpointer.writer.poll()
        statuses = [_RankStatus(*numbers) for numbers in self._strategy.all_gather_numbers(self._own_status(batch))]
        highest = _RankStatus(*map(max, zip(*statuses, strict=True)))
        if highest.diverged:
            self._checkpointer.require_healthy()
        if highest.signal or highest.out_of_time:
            self._stop.heed()
            self._save_to_stop()
            raise Stopped(int(highest.signal)) if highest.signal else Paused()
        if highest.unreadable:
            self._note_unreadable(batch)
        self.should_checkpoint = bool(statuses[0].should_checkpoint)
        self.seconds_since_validation = statuses[0].seconds_since_validation
        total = _RankStatus(*map(sum, zip(*statuses, strict=True)))
        return replace(batch, total_weight=total.weight, samples=int(total.samples), tokens=int(total.tokens))

    def _own_status(self, batch: Batch) -> _RankStatus:
        log = self._log
        needed = self._checkpointer.writer.seconds_to_stop(max(log.step_seconds, default=0), self._checkpointer.size)
        upload = self._seconds_to_upload(self._checkpointer.size) if self._seconds_to_upload else None
        measures_upload = upload == 0 and log.state.steps + 1 == self._first_step
        return _RankStatus(
            weight=batch.total_weight,
            samples=batch.samples,
            tokens=batch.tokens,
            unreadable=len(batch.unreadable),
            diverged=log.diverged_at,
            signal=self._stop.signal_number,
            # Each start makes at least one step, or a short limit would never let the run end.
            out_of_time=self._strategy.is_global_zero
            and bool(log.step_seconds)
            and self._stop.is_within(needed + (upload or 0)),
            should_checkpoint=measures_upload or self._checkpointer.writer.is_due(log.state.steps + 1),
            seconds_since_validation=log.state.train_seconds - log.state.validated_seconds,
        )

    def _note_unreadable(self, batch: Batch) -> None:
        gathered = tuple(sample for samples in self._strategy.all_gather(batch.unreadable) for sample in samples)
        self._log.note_unreadable(replace(batch, unreadable=gathered))
        unreadable = self._log.state.unreadable
        skipped, example = self._skipped_before + len(unreadable), Unreadable(*next(iter(unreadable.items())))
        try:
            require_few_skipped(skipped, self._samples, self._max_skipped, example)
        except InputError:
            self._save_to_stop()
            raise

    def _save_to_stop(self) -> None:
        if self.saves_to_stop:
            with phase("saving a checkpoint to stop"):
                self._checkpointer.save_to_stop()
