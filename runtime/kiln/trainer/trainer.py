"""Runs one training attempt: the loop, and what comes before and after it."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from kiln.checkpoints.store import (
    Checkpoint,
    CheckpointStore,
    CheckpointWriter,
    TrainState,
    load_weights,
    require_same_weights,
    reshard,
    unpack,
)
from kiln.console import phase
from kiln.data.batch import seed_from, seed_globals
from kiln.data.loader import Loader
from kiln.data.sampler import shard_for_rank
from kiln.data.splits import check_data_quality
from kiln.errors import CudaGraphsFailed, InputError, MemoryRanOut
from kiln.launch.rank import restart_cause, started_at
from kiln.observe.cost import CostModel
from kiln.observe.events import (
    DataDescribed,
    Ended,
    Event,
    Faulted,
    Noted,
    Signalled,
    Skipped,
    Started,
    Stream,
    Warned,
    read_records,
)
from kiln.observe.terminal import baseline_warning
from kiln.plan import Plan
from kiln.run_files import CHECKPOINTS, EVENTS, MEMORY_SUMMARY, SETTINGS, SUMMARY
from kiln.rundir.folder import RunFolder, UploadTime, disk_space_warning, ephemeral_disk_warning
from kiln.rundir.provenance import changes_since_last_start, describe_environment
from kiln.settings import Settings
from kiln.signals import Stopped, StopSignal
from kiln.system.machine import Gpu, Machine
from kiln.tasks import Task
from kiln.tasks.models.layers import count_parameters, describe_trainable, first_line
from kiln.tasks.task import source_of
from kiln.trainer.device import Device, diverged, explaining_device_errors, is_from_cuda, is_out_of_memory
from kiln.trainer.distributed import Strategy
from kiln.trainer.engine import Engine, TaskScheduler, WeightAverage
from kiln.trainer.evaluation import (
    check_before_planning,
    check_evaluation,
    evaluate,
    goal_of,
    score_of,
    wants_sanity_check,
)
from kiln.trainer.monitoring import idle_settings, leave_memory_summary
from kiln.trainer.planner import Planner, pixels_cached
from kiln.trainer.progress import CheckpointManager, MetricsLogger, PlanChanges, StepCoordinator, should_stop_early
from kiln.trainer.results import (
    ResultSaver,
    bottleneck_of,
    compared_answers,
    load_kept_weights,
    score_test_set,
    summarize,
    undefined_goal_warning,
)
from kiln.trainer.schedule import TrainSchedule
from kiln.trainer.trials import close_stores

_TRAINING, _VALIDATION = 1, 2

_STEPS = 8
_WARM_STEPS = 2
_VALIDATION_BATCHES = 4


def train(
    engine: Engine,
    schedule: TrainSchedule,
    log: MetricsLogger,
    checkpointer: CheckpointManager,
    coordinator: StepCoordinator,
    changes: PlanChanges,
) -> None:
    device, strategy, state = engine.device, engine.strategy, log.state
    steps = (
        shard_for_rank(schedule.sampler.batch_indexes(step), strategy.rank, strategy.world_size)
        for step in range(state.steps, schedule.steps)
    )
    loader, source = device.loader(), source_of(engine.task, engine.task.train_set)

    with closing(loader), closing(loader.batches(source, steps, changes.worker_trial())) as batches:
        if state.steps > state.validated_step and schedule.validates_after(state.steps):
            # The run was stopped before this validation.
            _validate_and_save(engine, schedule, loader, log, checkpointer, coordinator)
        for step, batch in enumerate(log.timed(batches), start=state.steps + 1):
            if should_stop_early(state, schedule.patience):
                return
            # With a seed for each step, a checkpoint needs no RNG state, and resumes on any device.
            device.seed(seed_from(_TRAINING, schedule.sampler.seed, step, strategy.rank))
            batch, lr = coordinator.before_step(batch), engine.scheduler.lr if engine.scheduler else schedule.lr(step)
            with nullcontext() if log.step_seconds else phase("taking the first step"):  # which may compile
                loss = engine.step(batch, lr)
            log.log_step(batch, loss, device, epoch=schedule.epoch_of(step), lr=lr)
            changes.note(step)
            if schedule.validates_after(step) or coordinator.seconds_since_validation >= schedule.eval_seconds:
                _validate_and_save(engine, schedule, loader, log, checkpointer, coordinator)
            elif coordinator.should_checkpoint:
                checkpointer.save()


def _validate_and_save(
    engine: Engine,
    schedule: TrainSchedule,
    loader: Loader,
    log: MetricsLogger,
    checkpointer: CheckpointManager,
    coordinator: StepCoordinator,
) -> None:
    state, is_due, score = log.state, coordinator.should_checkpoint, None
    checkpointer.require_healthy()
    if not state.samples:
        raise InputError("no training sample could be read.", "see the warnings above for the causes.")
    state.validated_seconds = state.train_seconds
    if engine.task.val_set is not None and len(engine.task.val_set):
        engine.device.seed(seed_from(_VALIDATION, schedule.sampler.seed, state.steps, engine.strategy.rank))
        score = _validate(engine, schedule, loader, log, coordinator)
    is_best = score is not None and not state.validations_since_best
    is_last = state.steps == schedule.steps or should_stop_early(state, schedule.patience)
    if is_due or is_best or is_last:
        checkpointer.save(score)


def _validate(
    engine: Engine, schedule: TrainSchedule, loader: Loader, log: MetricsLogger, coordinator: StepCoordinator
) -> list[float]:
    """Returns the score."""
    size, batches = schedule.sampler.batch_size, slice(None, None, schedule.val_stride)
    with engine.ema.applied() if engine.ema else nullcontext():
        found = evaluate(
            engine, engine.task.val_set, loader, batch_size=size, before_batch=coordinator.before_step, batches=batches
        )
    if not math.isfinite(found.metrics.get("loss", 0)):
        raise diverged(log.state.steps, "the validation loss is not finite", engine.device.plan.precision.value)
    goal = goal_of(engine.task, schedule.metric, found)
    score = score_of(found.metrics, goal)
    if engine.scheduler:
        engine.scheduler.validated(found.metrics, goal)
    log.log_validation(found, score, epoch=schedule.epoch_of(log.state.steps), goal=goal)
    return score


def shortened(schedule: TrainSchedule, val_samples: int, steps: int | None) -> TrainSchedule:
    stride = max(1, -(-val_samples // (schedule.sampler.batch_size * _VALIDATION_BATCHES)))
    return replace(
        schedule, steps=min(steps or _STEPS, schedule.steps), is_dry_run=True, val_stride=stride, patience=None
    )


def estimate_full_run(
    schedule: TrainSchedule, short: TrainSchedule, log: MetricsLogger, val_samples: int, plan: Plan, *, set_up: float
) -> dict[str, object]:
    timed = range(max(min(_WARM_STEPS, short.steps - 1), short.steps - len(log.step_seconds)), short.steps)
    per_step = float(np.mean(list(log.step_seconds)[-len(timed) :]))
    of_whole_run = {}
    if plan.data_on_device.value:  # these steps waited for decoding, as only those of the first epoch will
        waited = float(np.mean(list(log.wait_seconds)[-len(timed) :]))
        wait_per_step = waited * min(1, schedule.sampler.steps_per_epoch / schedule.steps)
        per_step += wait_per_step - waited
        of_whole_run["limit"] = bottleneck_of(plan, wait_per_step / per_step)
    if (lengths := schedule.sampler.lengths) is not None:  # these few batches may have been short ones, or long
        per_step *= lengths.mean() / np.mean([lengths[schedule.sampler.batch_indexes(step).indexes] for step in timed])
    batches = -(-val_samples // schedule.sampler.batch_size)
    per_validation = log.validation_seconds * batches / max(1, len(range(0, batches, short.val_stride)))
    validations = max(schedule.validations, math.ceil(schedule.steps * per_step / schedule.eval_seconds))
    return {
        "samples_per_second": round(schedule.sampler.batch_size / per_step, 2),
        "estimated_seconds": round(set_up + schedule.steps * per_step + validations * per_validation, 1),
        **of_whole_run,
    }


class Trainer:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        schedule: TrainSchedule,
        folder: RunFolder,
        settings: Settings,
        machine: Machine,
        strategy: Strategy,
        stop: StopSignal,
    ) -> None:
        self._began = time.perf_counter()
        self._task, self._model, self._schedule, self._folder = task, model, schedule, folder
        self._settings, self._machine, self._strategy, self._stop = settings, machine, strategy, stop
        self._val_samples = 0 if task.val_set is None else len(task.val_set)
        self._planner = Planner(folder, machine, settings, strategy)
        self._saver = ResultSaver(folder, task, self._planner.plan.device.value)
        self._engine: Engine | None = None
        self._changes: PlanChanges | None = None
        self._gpu_utilization: Callable[[], float | None] = lambda: None
        self._cost_model = (
            CostModel.of(settings.price, settings.prices) if strategy.is_global_zero and not settings.dry_run else None
        )

    def run(
        self,
        read: Callable[[], Checkpoint | None],
        resume_events: list[Event],
        stream: Stream,
        gpu_utilization: Callable[[], float | None],
    ) -> dict[str, Any]:
        self._gpu_utilization = gpu_utilization
        with phase("reading the checkpoint"):
            snapshot, settings = read(), self._settings
        log = MetricsLogger(stream, TrainState(**unpack(snapshot.state["progress"], {})) if snapshot else None)
        store, step = CheckpointStore(self._folder.path / CHECKPOINTS), log.state.steps
        writer = CheckpointWriter(
            store, every=settings.checkpoint_every, keep=settings.keep_checkpoints, step=step, tell=stream.emit
        )
        try:
            for event in self._first_events(resume_events, resumed=bool(snapshot)):
                stream.emit(event)
            with (
                explaining_device_errors(self._micro_batch_size, self._machine),
                self._attributing_errors_to_graphs(),
                self._strategy.detecting_lost_peers(),
                closing(writer),
            ):
                with phase("setting up"):
                    engine, checkpointer, changes = self._prepare(snapshot, log, writer)
                del snapshot  # it is as large as the model and its optimizer
                if not log.state.steps and not settings.dry_steps:
                    log.state.first_answers = self._sample_answers(engine)
                cached = pixels_cached(
                    self._task, self._planner.plan, settings, self._machine, checkpoint_bytes=checkpointer.size
                )
                with cached, self._stop.deferred(unless=partial(self._can_stop_at_once, writer, log.state, step)):
                    coordinator = self._coordinator(engine, log, checkpointer)
                    run_loop = partial(
                        train, engine, log=log, checkpointer=checkpointer, coordinator=coordinator, changes=changes
                    )
                    finish = partial(self._finish, engine, log=log, checkpointer=checkpointer, coordinator=coordinator)
                    if settings.dry_run:
                        summary = self._dry_run(run_loop, finish, log, checkpointer)
                    else:
                        run_loop(self._schedule)
                        summary = finish(self._schedule)
                    self._stop.cancel_reminders()
                    return self._strategy.run_on_rank_zero(lambda: self._end(summary, stream))
        except BaseException as ending:
            with suppress(OSError):  # on a full disk, the first failure is the one to report
                self._end_early(ending, log, writer)
            raise
        finally:
            close_stores(self._task)  # a notebook keeps the task

    @contextmanager
    def _attributing_errors_to_graphs(self) -> Iterator[None]:
        """An error in a replay can surface in any later call. If the graphs were not the cause, it recurs without."""
        try:
            yield
        except CudaGraphsFailed:
            self._stop.check()  # a signal may have broken the capture, and must not become a restart
            raise
        except RuntimeError as error:
            if self._engine and self._engine.graph_step and is_from_cuda(error):
                self._stop.check()
                raise CudaGraphsFailed(first_line(error)) from None
            raise

    def _can_stop_at_once(self, writer: CheckpointWriter, state: TrainState, first_step: int) -> bool:
        """Compiling in the first step, or merging after the last, need not keep a signal waiting.

        In between, ranks must stop together, and only rank 0 knows what is saved.
        """
        needs_no_peer = self._strategy.world_size == 1 or state.steps in (first_step, self._schedule.steps)
        return needs_no_peer and writer.has_saved(state.steps)

    def _coordinator(self, engine: Engine, log: MetricsLogger, checkpointer: CheckpointManager) -> StepCoordinator:
        upload = UploadTime.of(self._folder, self._settings, log.stream.emit) if self._strategy.is_global_zero else None
        seconds, most = upload.seconds if upload else None, self._settings.max_skipped
        return StepCoordinator(engine, log, checkpointer, self._stop, max_skipped=most, seconds_to_upload=seconds)

    def _first_events(self, resume_events: list[Event], *, resumed: bool) -> Iterator[Event]:
        task, schedule = self._task, self._schedule
        yield from (event for event in resume_events if isinstance(event, Faulted))  # it belongs to the previous start
        gpus = [gpu] * self._strategy.world_size if (gpu := self._gpu()) else []
        environment = describe_environment(gpus, self._machine.driver) if self._strategy.is_global_zero else None
        changes = changes_since_last_start(self._folder.path / EVENTS, environment) if environment else []
        yield Started(
            model=self._settings.model or type(task).__name__,
            parameters=count_parameters(self._model),
            train_samples=len(task.train_set),
            val_samples=self._val_samples,
            epochs=schedule.epochs,
            steps=schedule.steps,
            batch_size=schedule.sampler.batch_size,
            lr=schedule.peak_lr,
            torch=str(torch.__version__),
            ranks=self._strategy.world_size,
            card=gpu.name if gpu else None,
            began=started_at() if not restart_cause() else None,
            environment=environment,
        )
        yield from changes
        yield DataDescribed(rows=task.describe_data() | {"trainable parameters": describe_trainable(self._model)})
        yield from (event for event in resume_events if not isinstance(event, Faulted))
        if task.selection and not resumed:
            yield from (Skipped(sample=sample.name, cause=sample.cause) for sample in task.selection.unreadable)
            yield from (Warned(cause=found.cause, fix=found.fix) for found in check_data_quality(task.selection))
        if cause := restart_cause():
            yield Noted(message=f"the ranks have restarted: {cause}")
        yield from idle_settings(task, schedule, self._settings)
        is_kept_here = not self._settings.dry_steps and not self._settings.sync  # --dry-steps only measures
        if is_kept_here and (warning := ephemeral_disk_warning(self._folder.path)):
            yield warning

    def require_compatible(self, snapshot: Checkpoint) -> None:
        require_same_weights(self._model, snapshot.tensors["model"], frozen=not self._task.rebuilds_frozen)

    def _prepare(
        self, snapshot: Checkpoint | None, log: MetricsLogger, writer: CheckpointWriter
    ) -> tuple[Engine, CheckpointManager, PlanChanges]:
        task, model, schedule = self._task, self._model, self._schedule
        if snapshot:
            self.require_compatible(snapshot)
        settings, batch_size = self._settings, schedule.sampler.batch_size
        if wants_sanity_check(task) and not self._strategy.sharded:
            check_before_planning(task, model, self._planner.plan, settings, batch_size, log.stream)
        self._strategy.run_on_rank_zero(lambda: self._saver.prepare(model))
        with phase("measuring memory and speed for the plan"):
            self._planner.settle(task, model, schedule, snapshot, log.stream)
        plan = self._planner.plan
        self._engine = Engine(
            task,
            model,
            Device(plan),
            plan.variant,
            lr=schedule.peak_lr,
            weight_decay=settings.weight_decay,
            optimizer=settings.optimizer,
            max_grad_norm=schedule.max_grad_norm,
            strategy=self._strategy,
        )
        self._engine.scheduler = TaskScheduler.of(task, self._engine.optimizer, schedule.steps)
        self._engine.ema = WeightAverage(model, settings.ema) if settings.ema else None
        self._engine.on_out_of_memory = lambda error: self._describe_oom(error, log)
        self._changes = PlanChanges(self._engine, log.stream)
        checkpointer = CheckpointManager(self._engine, log, writer, self._notes)
        if self._strategy.is_global_zero and (
            warning := disk_space_warning(self._folder.path, checkpointer.size, self._settings.keep_checkpoints)
        ):
            log.stream.emit(warning)
        if snapshot:
            checkpointer.restore(snapshot, with_new_settings=self._settings.allow_changes)
        self._strategy.all_gather(None, long_timeout=True)  # from here on, a peer that is silent for long is lost
        if wants_sanity_check(task) and self._strategy.sharded:  # no rank could hold the model alone
            check_evaluation(self._engine, settings, batch_size, log.stream)
            reshard(model)
        return self._engine, checkpointer, self._changes

    def _sample_answers(self, engine: Engine) -> dict[str, str]:
        with phase("generating sample answers (--sample-answers 0 skips them)"):
            count = self._settings.sample_answers
            return dict(islice(engine.sample_answers().items(), count)) if count else {}

    @phase("finishing the run")
    def _finish(
        self,
        engine: Engine,
        schedule: TrainSchedule,
        *,
        log: MetricsLogger,
        checkpointer: CheckpointManager,
        coordinator: StepCoordinator,
    ) -> dict[str, Any]:
        progress, model = log.state, self._model
        if stopped_early := progress.steps < schedule.steps:
            waited = f"{schedule.patience} validation{'' if schedule.patience == 1 else 's'}"
            log.stream.emit(Noted(message=f"early stopping: no improvement in {waited}"))
        step, progress.metrics = load_kept_weights(
            engine, checkpointer, log, best=self._settings.keep_weights == "best"
        )
        coordinator.saves_to_stop = False
        tested = score_test_set(engine, schedule, coordinator, log.stream)
        if progress.first_answers and self._settings.sample_answers:
            tested["answers"] = compared_answers(progress.first_answers, self._sample_answers(engine))
        gathered = checkpointer.weights() if self._strategy.sharded else None
        if not self._strategy.is_global_zero:
            return {}
        if gathered is not None:
            seed_globals(self._settings.seed)
            load_weights(model := self._task.build_model(), gathered)
        if not self._folder.read(SETTINGS):
            cause = f"{self._folder.path} has been deleted or emptied during the run."
            log.stream.emit(Warned(cause=cause, fix="the result is saved there again, without the run's history."))
        if engine.graph_step:  # checking the saved model needs some room on the device
            engine.graph_step.release_memory()
        tested |= self._saver.save(model, log.stream)
        if not self._settings.dry_run and (
            warning := baseline_warning(progress.metrics) or undefined_goal_warning(progress)
        ):
            log.stream.emit(warning)
        return self._summary(log, None) | tested | {"kept_step": step, "stopped_early": stopped_early}

    def _dry_run(
        self,
        run_loop: Callable[[TrainSchedule], None],
        finish: Callable[[TrainSchedule], dict[str, Any]],
        log: MetricsLogger,
        checkpointer: CheckpointManager,
    ) -> dict[str, Any]:
        set_up = time.perf_counter() - self._began
        run_loop(short := shortened(self._schedule, self._val_samples, self._settings.dry_steps))
        checkpointer.save_to_stop()
        estimates = estimate_full_run(self._schedule, short, log, self._val_samples, self._planner.plan, set_up=set_up)
        return finish(short) | {"dry_run": True} | estimates

    def _end_early(self, ending: BaseException, log: MetricsLogger, writer: CheckpointWriter) -> None:
        if isinstance(ending, MemoryRanOut) and self._engine:
            self._planner.save_micro_batch(self._engine.micro_batch, has_freed_images=self._engine.has_freed_images)
        elif isinstance(ending, CudaGraphsFailed):
            self._planner.save_graphs_failure(ending.reason)
        elif isinstance(error := ending.__context__, Exception) and is_out_of_memory(error):
            self._describe_oom(error, log)
            log.stream.emit(Noted(message=f"a summary of the memory in use is in {self._folder.path / MEMORY_SUMMARY}"))
        if self._strategy.is_global_zero:
            summary, step = self._summary(log, ending), log.state.steps
            if isinstance(ending, Stopped):
                cause = signal.Signals(ending.signal_number).name if ending.signal_number else "time limit"
                log.stream.emit(Signalled(cause=cause, step=step, lost_steps=step - writer.saved_step))
            elif "error" in summary:
                log.stream.emit(Faulted(cause=summary["error"], step=step, lost_steps=step - writer.saved_step))
            self._end(summary, log.stream)

    def _describe_oom(self, error: Exception, log: MetricsLogger) -> None:
        where = f"in step {log.state.steps + 1:,} on rank {self._strategy.rank}"
        leave_memory_summary(
            self._folder, f"Memory ran out {where}, with a micro-batch size of {self._micro_batch_size()}.\n{error}"
        )

    def billed(self, summary: dict[str, Any], *, until_now: bool) -> dict[str, Any]:
        if not self._cost_model:
            return summary
        history = list(read_records(self._folder.path / EVENTS, every_step=False))
        history += [{"event": "now", "time": time.time()}] if until_now else []
        return summary | {"cost": self._cost_model.bill(history, summary.get("peak_memory_bytes"))}

    def _end(self, summary: dict[str, Any], stream: Stream) -> dict[str, Any]:
        summary = self.billed(summary, until_now=True)
        self._folder.write_json(SUMMARY, summary)
        stream.emit(Ended(summary=summary))
        return summary

    def _summary(self, log: MetricsLogger, ending: BaseException | None) -> dict[str, Any]:
        if self._changes:
            self._changes.catch_up(log.state.steps)
        return summarize(
            self._task,
            log.state,
            (self._changes or self._planner).plan,
            out=self._folder.path,
            seconds=time.perf_counter() - self._began,
            ending=ending,
            gpu_utilization=self._gpu_utilization(),
        )

    def _gpu(self) -> Gpu | None:
        machine, device = self._machine, self._settings.device
        return machine.gpus[machine.index_of(device)] if machine.gpus and device != "cpu" else None

    def _micro_batch_size(self) -> int:
        return (self._engine.micro_batch if self._engine else self._planner.plan.micro_batch).samples

    def _notes(self) -> dict[str, Any]:
        events = self._folder.path / EVENTS
        return {
            "room": self._planner.memory_config_key,
            "events_bytes": events.stat().st_size if events.exists() else 0,
        }
