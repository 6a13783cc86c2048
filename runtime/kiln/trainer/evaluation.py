"""Evaluates the model on the validation set, each sample once."""

import math
from collections import Counter
from contextlib import closing
from itertools import islice, tee

from kiln.data.loading.datasets import as_source
from kiln.data.loading.loader import Loader
from kiln.data.loading.sampler import sequential_batches, shard_for_rank
from kiln.data.loading.source import lengths_of
from kiln.errors import InputError
from kiln.tasks import Task, Tensors
from kiln.trainer.confusion_matrix import ConfusionMatrix
from kiln.trainer.coordinator import StepCoordinator
from kiln.trainer.engine import Engine
from kiln.trainer.failures import diverged
from kiln.trainer.metrics_logger import MetricsLogger
from kiln.trainer.schedule import TrainSchedule


def validate(
    engine: Engine, schedule: TrainSchedule, loader: Loader, log: MetricsLogger, coordinator: StepCoordinator
) -> list[float]:
    """Returns the score."""
    source, strategy = as_source(engine.task.val_set), engine.strategy
    steps = islice(
        sequential_batches(len(source), schedule.sampler.batch_size, lengths_of(source)), 0, None, schedule.val_stride
    )
    sums: Tensors = {}
    weight, samples = 0.0, 0
    strategy.broadcast_buffers(engine.model)
    engine.model.eval()
    (to_read, shards), confusion = (
        tee(shard_for_rank(draws, strategy.rank, strategy.world_size) for draws in steps),
        ConfusionMatrix(),
    )
    with closing(loader.batches(source, to_read)) as batches:
        for batch, draws in zip(map(coordinator.before_step, batches), shards, strict=True):
            sums = {name: sums.get(name, 0) + value for name, value in engine.eval_step(batch).items()}
            confusion.add(draws, batch.weights, engine.predictions)
            weight, samples = weight + batch.total_weight, samples + batch.samples
    engine.model.train()
    if not samples:
        raise InputError("no validation sample could be read.", "see the warnings above for the causes.")
    totals: Counter[str] = Counter()
    for own in strategy.all_gather({name: total.item() for name, total in sums.items()}):
        totals.update(own)
    metrics = {name: total / weight for name, total in totals.items()}
    if not math.isfinite(metrics["loss"]):
        raise diverged(log.state.steps, "the validation loss is not finite", engine.device.plan.precision.value)
    score = score_of(metrics, engine.task)
    epoch, goal = schedule.epoch_of(log.state.steps), _goal_of(metrics, engine.task)
    log.log_validation(
        metrics, score, epoch=epoch, samples=samples, goal=goal, confusion=confusion.of_all_ranks(strategy)
    )
    return score


def score_of(metrics: dict[str, float], task: Task) -> list[float]:
    """Higher is better. The loss breaks ties."""
    direction, name = _goal_of(metrics, task)
    if name not in metrics or direction not in ("max", "min"):
        fix = f'set goal = ("max", NAME) or ("min", NAME), with one of: {", ".join(metrics)}.'
        raise InputError(f"the task's goal cannot be {task.goal!r}.", fix)
    value = metrics[name] if direction == "max" else -metrics[name]
    return [value if math.isfinite(value) else -1e308, -metrics["loss"]]


def _goal_of(metrics: dict[str, float], task: Task) -> tuple[str, str]:
    return task.goal or (("max", "accuracy") if "accuracy" in metrics else ("min", "loss"))
