"""Scores the model on the validation set, each sample once."""

import math
from collections import Counter
from contextlib import closing
from itertools import islice, tee

from kiln.data.loading.datasets import as_source
from kiln.data.loading.loader import Loader
from kiln.data.loading.sampler import in_sequence, share_of
from kiln.data.loading.source import lengths_of
from kiln.errors import InputError
from kiln.tasks import Task, Tensors
from kiln.trainer.confusion_matrix import Verdicts
from kiln.trainer.coordinator import Huddle
from kiln.trainer.engine import Learner
from kiln.trainer.failures import diverged
from kiln.trainer.metrics_logger import Logbook
from kiln.trainer.schedule import Course


def validate(learner: Learner, course: Course, loader: Loader, log: Logbook, huddle: Huddle) -> list[float]:
    """Returns the score."""
    source, team = as_source(learner.task.val_set), learner.team
    steps = islice(in_sequence(len(source), course.order.batch_size, lengths_of(source)), 0, None, course.val_stride)
    sums: Tensors = {}
    weight, samples = 0.0, 0
    team.align_buffers(learner.model)
    learner.model.eval()
    (to_read, shares), verdicts = tee(share_of(draws, team.rank, team.size) for draws in steps), Verdicts()
    with closing(loader.batches(source, to_read)) as batches:
        for batch, draws in zip(map(huddle.over, batches), shares, strict=True):
            sums = {name: sums.get(name, 0) + value for name, value in learner.score(batch).items()}
            verdicts.add(draws, batch.weights, learner.verdicts)
            weight, samples = weight + batch.total_weight, samples + batch.samples
    learner.model.train()
    if not samples:
        raise InputError("no validation sample could be read.", "see the warnings above for the causes.")
    totals: Counter[str] = Counter()
    for own in team.gather({name: total.item() for name, total in sums.items()}):
        totals.update(own)
    metrics = {name: total / weight for name, total in totals.items()}
    if not math.isfinite(metrics["loss"]):
        raise diverged(log.progress.steps, "the validation loss is not finite", learner.device.plan.precision.value)
    score = score_of(metrics, learner.task)
    epoch, goal = course.epoch_of(log.progress.steps), _goal_of(metrics, learner.task)
    log.validated(metrics, score, epoch=epoch, samples=samples, goal=goal, verdicts=verdicts.of_all_ranks(team))
    return score


def score_of(metrics: dict[str, float], task: Task) -> list[float]:
    """Higher is better. The loss settles ties."""
    direction, name = _goal_of(metrics, task)
    if name not in metrics or direction not in ("max", "min"):
        fix = f'set goal = ("max", NAME) or ("min", NAME), with one of: {", ".join(metrics)}.'
        raise InputError(f"the task's goal cannot be {task.goal!r}.", fix)
    value = metrics[name] if direction == "max" else -metrics[name]
    return [value if math.isfinite(value) else -1e308, -metrics["loss"]]


def _goal_of(metrics: dict[str, float], task: Task) -> tuple[str, str]:
    return task.goal or (("max", "accuracy") if "accuracy" in metrics else ("min", "loss"))
