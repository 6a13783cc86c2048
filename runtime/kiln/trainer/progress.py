"""What the loop keeps track of: metrics, the best score, checkpoints, plan changes, and what the ranks agree on."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from torch import Tensor

from kiln.checkpoints.store import (
    EMA,
    Checkpoint,
    CheckpointWriter,
    TrainState,
    checkpoint_bytes,
    copy_weights,
    load_optimizer,
    load_weights,
    optimizer_state,
    pack,
    unpack,
)
from kiln.console import phase
from kiln.data.batch import Batch
from kiln.data.loader import WorkerTrial
from kiln.data.sampler import Unreadable
from kiln.data.splits import require_few_skipped
from kiln.errors import InputError
from kiln.launch.rank import heartbeat
from kiln.observe.events import Noted, Skipped, Stepped, Stream, Validated
from kiln.plan import Choice
from kiln.signals import Paused, Stopped, StopSignal
from kiln.trainer.device import AsyncScalar, Device, diverged, masks_of, not_finite_in
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation import Evaluation

_MAX_STEPS_AHEAD = 8
"""Graphs are queued far faster than they run, and a stop has to wait for all that is queued."""

IMAGES_FREED = "memory ran out with the images on the device"


def record_score(state: TrainState, score: list[float]) -> None:
    """Higher is better, and only a strict improvement counts."""
    if state.best_score is None or score > state.best_score:
        state.best_score, state.validations_since_best = score, 0
    else:
        state.validations_since_best += 1


def should_stop_early(state: TrainState, patience: int | None) -> bool:
    return patience is not None and state.validations_since_best >= patience


class MetricsLogger:
    def __init__(self, stream: Stream, state: TrainState | None = None) -> None:
        self.stream = stream
        self.state = state or TrainState()
        self.diverged_at = 0
        """The first step whose loss was not finite."""
        self.step_seconds: deque[float] = deque(maxlen=64)
        self.wait_seconds: deque[float] = deque(maxlen=64)
        """How long each of those steps waited for data."""
        self.validation_seconds = 0.0
        self._pending: deque[tuple[Stepped, AsyncScalar]] = deque()
        self._last_wait = 0.0
        self._since = time.perf_counter()

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Starts the clock, and notes how long each batch keeps the loop waiting."""
        asked = self._since = time.perf_counter()
        for batch in batches:
            self._last_wait = time.perf_counter() - asked
            self.state.data_wait_seconds += self._last_wait
            yield batch
            asked = time.perf_counter()

    def log_step(self, batch: Batch, loss: Tensor, device: Device, *, epoch: int, lr: float) -> None:
        """The event follows when its loss has arrived, so the device is never left idle for it."""
        self.state.steps += 1
        self.state.samples += batch.samples
        self.state.tokens += batch.tokens
        step, wait = self.state.steps, round(self._last_wait, 6)
        event = Stepped(
            step=step, epoch=epoch, loss=0, lr=lr, samples=batch.samples, tokens=batch.tokens, data_wait_seconds=wait
        )
        if batch.total_weight:
            self._pending.append((event, device.download(loss)))
        while self._pending and (len(self._pending) > _MAX_STEPS_AHEAD or self._pending[0][1].is_ready()):
            self._emit_oldest()
        self.step_seconds.append(self._count_time())
        self.wait_seconds.append(wait)

    def catch_up(self) -> None:
        """Waits for the steps that the device has not finished."""
        if self._pending:
            while self._pending:
                self._emit_oldest()
            seconds = self._count_time()
            self.step_seconds[-1] += seconds

    def log_validation(self, found: Evaluation, score: list[float], *, epoch: int, goal: tuple[str, str]) -> None:
        state = self.state
        state.validated_step, state.metrics, state.metric = state.steps, found.results, goal[1]
        record_score(state, score)
        event = Validated(step=state.steps, epoch=epoch, samples=found.samples, metrics=found.metrics, goal=goal)
        self.stream.emit(replace(event, is_best=not state.validations_since_best, confusion=found.confusion))
        now = time.perf_counter()
        self.validation_seconds, self._since = now - self._since, now

    def note_unreadable(self, batch: Batch) -> None:
        for sample in batch.unreadable:
            if sample.name not in self.state.unreadable:
                self.state.unreadable[sample.name] = sample.cause
                self.stream.emit(Skipped(sample=sample.name, cause=sample.cause))

    def _emit_oldest(self) -> None:
        event, pending = self._pending.popleft()
        loss = pending.wait()
        if not math.isfinite(loss) and not self.diverged_at:
            self.diverged_at = event.step
        self.stream.emit(replace(event, loss=loss, time=time.time()))

    def _count_time(self) -> float:
        now = time.perf_counter()
        seconds, self._since = now - self._since, now
        self.state.train_seconds += seconds
        return seconds


class CheckpointManager:
    """Every rank makes these calls, and rank 0 writes."""

    def __init__(
        self, engine: Engine, log: MetricsLogger, writer: CheckpointWriter, notes: Callable[[], dict[str, Any]]
    ) -> None:
        """`notes` gives what else a checkpoint should hold."""
        self.writer = writer
        self._engine, self._log, self._notes = engine, log, notes
        self._frozen = not engine.task.rebuilds_frozen
        self._masks = masks_of(engine.model)
        self._last_saved = (log.state.steps, log.state.validated_step)
        self.size = checkpoint_bytes(engine.model, frozen=self._frozen) + (engine.ema.bytes if engine.ema else 0)

    def require_healthy(self) -> None:
        """Waits for the device. Raises if training has diverged, so that such a state is never saved."""
        self._log.catch_up()
        precision = self._engine.device.plan.precision.value
        if self._log.diverged_at:
            raise diverged(self._log.diverged_at, "the loss is not finite", precision)
        if sign := next(
            filter(None, self._engine.strategy.all_gather(not_finite_in(self._engine.model, self._masks))), None
        ):
            raise diverged(self._log.state.steps, sign, precision)

    def save(self, score: list[float] | None = None) -> None:
        """Returns when the state is copied; it is written in the background."""
        train_state, engine = self._log.state, self._engine
        if self._last_saved == (train_state.steps, train_state.validated_step):
            return
        self.require_healthy()
        self._last_saved = (train_state.steps, train_state.validated_step)
        engine.strategy.run_on_rank_zero(self.writer.wait)  # a slow disk must not look like a hung peer
        if engine.strategy.is_global_zero or engine.strategy.sharded:
            averaged = {EMA: engine.ema.state_dict()} if engine.ema else {}
            weights, optimizer = self._state()
        if engine.strategy.is_global_zero:
            tensors: dict[str, Tensor] = {}
            document = {
                "progress": pack(asdict(train_state), {}),
                "optimizer": pack(optimizer, tensors),
                "scaler": engine.scaler.state_dict(),
                "load": asdict(engine.micro_batch),
                **({"scheduler": pack(engine.scheduler.state_dict(), {})} if engine.scheduler else {}),
                **self._notes(),
            }
            files = {"model": weights, "optimizer": tensors, **averaged}
            self.writer.begin(Checkpoint(step=train_state.steps, tensors=files, state=document, score=score))
        if engine.strategy.world_size > 1:
            engine.strategy.all_gather(None, long_timeout=True)

    def save_to_stop(self) -> None:
        self.writer.wait()
        if self._engine.strategy.run_on_rank_zero(lambda: self.writer.saved_step != self._log.state.steps):
            self._last_saved = (-1, -1)  # the write failed, so save again
        self.save()
        self._engine.strategy.run_on_rank_zero(self.writer.require_saved)

    @phase("restoring the checkpoint")
    def restore(self, snapshot: Checkpoint, *, with_new_settings: bool) -> None:
        engine, weights = self._engine, snapshot.tensors["model"]
        optimizer = unpack(snapshot.state["optimizer"], snapshot.tensors["optimizer"])
        if with_new_settings or engine.scheduler:
            optimizer["groups"] = [{} for _ in optimizer["groups"]]
        if engine.scheduler:
            engine.scheduler.restore(unpack(snapshot.state.get("scheduler"), {}), snapshot.step)
        load_weights(engine.model, weights)
        load_optimizer(engine.optimizer, engine.model, optimizer)
        if snapshot.state["scaler"]:
            engine.scaler.load_state_dict(snapshot.state["scaler"])
        if engine.ema:
            engine.ema.restore(snapshot.tensors.get(EMA, {}), snapshot.step)

    def weights(self) -> dict[str, Tensor]:
        return self._state()[0]

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        load_weights(self._engine.model, weights)

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        model, optimizer = self._engine.model, self._engine.optimizer
        if self._engine.strategy.sharded:
            from kiln.trainer.fsdp import gather

            return gather(model, optimizer, frozen=self._frozen)
        return copy_weights(model, frozen=self._frozen), optimizer_state(optimizer, model)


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
            self._stop.cancel_reminders()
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


class PlanChanges:
    def __init__(self, engine: Engine, stream: Stream) -> None:
        self.plan = engine.device.plan
        self._engine, self._stream = engine, stream

    def note(self, step: int) -> None:
        for message in self.catch_up(step):
            self._say(message)

    def catch_up(self, step: int) -> list[str]:
        engine, graph_step, messages = self._engine, self._engine.graph_step, []
        if graph_step and graph_step.failure and self.plan.cuda_graphs.value:
            self.plan = replace(self.plan, cuda_graphs=Choice(False, graph_step.failure))
            messages.append(
                f"CUDA graphs are off from step {step}, and the steps run in eager mode: {graph_step.failure}"
            )
        if engine.has_freed_images and self.plan.data_on_device.value:
            self.plan = replace(self.plan, data_on_device=Choice(False, IMAGES_FREED))
            messages.append(f"memory ran out in step {step}, which was retried without the images on the device")
        if (micro_batch := engine.micro_batch) != self.plan.micro_batch:
            if micro_batch.samples != self.plan.micro_batch.samples:
                self.plan = replace(
                    self.plan, micro_batch_size=Choice(micro_batch.samples, "memory ran out with larger micro-batches")
                )
            if micro_batch != self.plan.micro_batch:
                self.plan = replace(self.plan, gradient_checkpointing=Choice(True, "memory ran out without it"))
            messages.append(f"memory ran out in step {step}, which was retried with {micro_batch}")
        return messages

    def worker_trial(self) -> WorkerTrial | None:
        if not self.plan.readers.is_provisional:
            return None
        return WorkerTrial(in_flight=self.plan.workers.value + self.plan.prefetch.value, report=self._note_workers)

    def _note_workers(self, gain: float, processes_stay: bool) -> None:
        reason = f"processes measured {gain:.2f}× the speed of threads"
        self.plan = replace(self.plan, readers=Choice("processes" if processes_stay else "threads", reason))
        self._say(f"images are decoded in worker {self.plan.readers.value} from now on: {reason}")

    def _say(self, message: str) -> None:
        self._stream.emit(Noted(message=message))
