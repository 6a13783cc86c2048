"""Gives the model the weights that the run keeps, and scores them on the test set."""

import math
from contextlib import closing
from typing import Any

from kiln.checkpoints.serialization import unpack
from kiln.checkpoints.train_state import TrainState
from kiln.observe.events import Warned
from kiln.observe.stream import Stream
from kiln.trainer.checkpoint_manager import CheckpointManager
from kiln.trainer.coordinator import StepCoordinator
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation.loop import evaluate
from kiln.trainer.evaluation.sanity_check import not_scored
from kiln.trainer.failures import is_from_cuda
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


def score_test_set(
    engine: Engine, schedule: TrainSchedule, coordinator: StepCoordinator, stream: Stream
) -> dict[str, Any]:
    """The summary's keys."""
    if (dataset := engine.task.test_set) is None or not len(dataset):
        return {}
    engine.device.seed(schedule.sampler.seed)
    size, batches = schedule.sampler.batch_size, slice(_DRY_RUN_BATCHES if schedule.is_dry_run else None)
    try:
        with closing(engine.device.loader()) as loader:
            found = evaluate(
                engine, dataset, loader, batch_size=size, before_batch=coordinator.before_step, batches=batches
            )
    except Exception as error:
        if engine.strategy.world_size > 1 or is_from_cuda(error):  # the other ranks, or the GPU, could not go on
            raise
        stream.emit(not_scored(error))  # the model is still worth saving
        return {}
    return {f"test_{name}": value for name, value in ({"samples": found.samples} | found.results).items()}


def undefined_goal(state: TrainState) -> Warned | None:
    if math.isfinite(state.metrics.get(state.metric or "", 0)):
        return None
    cause = f"val_{state.metric} is not a number, so the validation loss has chosen the weights."
    return Warned(cause=cause, fix="choose another --metric; AUC needs both classes, and a correlation varied values.")
