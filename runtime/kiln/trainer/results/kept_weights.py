"""Gives the model the weights that the run keeps, and scores them on the test set."""

from contextlib import closing
from typing import Any

from kiln.checkpoints.serialization import unpack
from kiln.trainer.checkpoint_manager import CheckpointManager
from kiln.trainer.coordinator import StepCoordinator
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation.loop import evaluate
from kiln.trainer.metrics_logger import MetricsLogger
from kiln.trainer.schedule import TrainSchedule

_DRY_RUN_BATCHES = 2


def load_kept_weights(
    engine: Engine, checkpointer: CheckpointManager, log: MetricsLogger, *, best: bool
) -> tuple[int, dict[str, Any]]:
    """On every rank. Returns their step and their validation results."""
    store, state = checkpointer.writer.store, log.state

    def read_better() -> tuple[int, dict[str, Any], dict[str, Any]] | None:
        checkpointer.writer.wait()
        names = store.by_score() if best and state.validations_since_best else []
        if not (name := next(store.whole(names, log.stream.emit), None)):
            return None
        kept = store.read(name)
        return kept.step, unpack(kept.state["progress"], {})["metrics"], kept.validated_weights

    if better := engine.strategy.run_on_rank_zero(read_better):
        checkpointer.load_weights(better[2])
        return better[:2]
    if engine.ema:
        engine.ema.apply_for_good()
    return state.steps, state.metrics


def score_test_set(engine: Engine, schedule: TrainSchedule, coordinator: StepCoordinator) -> dict[str, Any]:
    """The summary's keys."""
    if (dataset := engine.task.test_set) is None or not len(dataset):
        return {}
    engine.device.seed(schedule.sampler.seed)
    size, batches = schedule.sampler.batch_size, slice(_DRY_RUN_BATCHES if schedule.is_dry_run else None)
    with closing(engine.device.loader()) as loader:
        found = evaluate(
            engine, dataset, loader, batch_size=size, before_batch=coordinator.before_step, batches=batches
        )
    return {f"test_{name}": value for name, value in ({"samples": found.samples} | found.results).items()}
