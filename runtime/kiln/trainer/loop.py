"""The training loop."""

from contextlib import closing

from kiln.data.loading.datasets import as_source
from kiln.data.loading.loader import Loader
from kiln.data.loading.sampler import shard_for_rank
from kiln.data.loading.seeds import seed_from
from kiln.errors import InputError
from kiln.trainer.checkpoint_manager import CheckpointManager
from kiln.trainer.coordinator import StepCoordinator
from kiln.trainer.early_stopping import should_stop_early
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation import validate
from kiln.trainer.metrics_logger import MetricsLogger
from kiln.trainer.plan_changes import PlanChanges
from kiln.trainer.schedule import TrainSchedule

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
    loader, source = device.loader(), as_source(engine.task.train_set)

    with closing(loader), closing(loader.batches(source, steps, changes.worker_trial())) as batches:
        if state.steps > state.validated_step and schedule.ends_epoch(state.steps):
            # The run was stopped before this validation.
            _end_epoch(engine, schedule, loader, log, checkpointer, coordinator)
        for step, batch in enumerate(log.timed(batches), start=state.steps + 1):
            if should_stop_early(state, schedule.patience):
                return
            # With a seed for each step, a checkpoint needs no RNG state, and resumes on any device.
            device.seed(seed_from(_TRAINING, schedule.sampler.seed, step, strategy.rank))
            batch, lr = coordinator.before_step(batch), schedule.lr(step)
            loss = engine.step(batch, lr)
            log.log_step(batch, loss, device, epoch=schedule.epoch_of(step), lr=lr)
            changes.note(step)
            if schedule.ends_epoch(step):
                _end_epoch(engine, schedule, loader, log, checkpointer, coordinator)
            elif coordinator.should_checkpoint:
                checkpointer.save()


def _end_epoch(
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
    if engine.task.val_set is not None and len(engine.task.val_set):
        engine.device.seed(seed_from(_VALIDATION, schedule.sampler.seed, state.steps, engine.strategy.rank))
        score = validate(engine, schedule, loader, log, coordinator)
    is_best = score is not None and not state.validations_since_best
    is_last = state.steps == schedule.steps or should_stop_early(state, schedule.patience)
    if is_due or is_best or is_last:
        checkpointer.save(score)
