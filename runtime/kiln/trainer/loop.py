"""The training loop."""

import math
from contextlib import closing, nullcontext

from kiln.data.loading.loader import Loader
from kiln.data.loading.sampler import shard_for_rank
from kiln.data.loading.seeds import seed_from
from kiln.errors import InputError
from kiln.tasks.task import source_of
from kiln.trainer.checkpoint_manager import CheckpointManager
from kiln.trainer.coordinator import StepCoordinator
from kiln.trainer.early_stopping import should_stop_early
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation.goal import goal_of, score_of
from kiln.trainer.evaluation.loop import evaluate
from kiln.trainer.failures import diverged
from kiln.trainer.metrics_logger import MetricsLogger
from kiln.trainer.plan_changes import PlanChanges
from kiln.trainer.schedule import TrainSchedule
from kiln.utils.phases import phase

_TRAINING, _VALIDATION = 1, 2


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
