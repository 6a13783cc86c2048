"""The length of a run, and its learning rate at each step."""

import math
from dataclasses import dataclass

from kiln.data.loading.datasets import as_source
from kiln.data.loading.sampler import Order
from kiln.data.loading.source import lengths_of
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks import Task


@dataclass(frozen=True, kw_only=True)
class Course:
    order: Order
    steps: int
    peak_lr: float
    warmup: float
    schedule: str
    clip: float = 0
    patience: int | None = None
    val_stride: int = 1
    """A dry run validates on every so-many-th batch."""

    @property
    def epochs(self) -> int:
        return self.epoch_of(self.steps)

    def epoch_of(self, step: int) -> int:
        return -(-step // self.order.steps_per_epoch)

    def ends_epoch(self, step: int) -> bool:
        return step % self.order.steps_per_epoch == 0 or step == self.steps

    def has_given_up(self, validations_since_best: int) -> bool:
        return self.patience is not None and validations_since_best >= self.patience

    def lr(self, step: int) -> float:
        """A function of the step (from 1), so a schedule has no state to save. No step has a rate of zero."""
        rising = math.ceil(self.warmup * self.steps)
        if step <= rising:
            return self.peak_lr * step / rising
        done = (step - rising - 1) / (self.steps - rising)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[self.schedule]
        return self.peak_lr * left


def clip_of(task: Task, settings: Settings) -> float:
    return task.recipe.clip if settings.clip is None else settings.clip


def set_course(task: Task, settings: Settings) -> Course:
    if getattr(task, "train_set", None) is None or not (samples := len(source := as_source(task.train_set))):
        raise InputError(f"{type(task).__name__} has no samples to train on.", "set self.train_set in its __init__.")
    batch_size = min(settings.batch_size or task.recipe.batch_size, samples)
    lengths = lengths_of(source) if settings.group_by_length else None
    order = Order(samples=samples, batch_size=batch_size, seed=settings.seed, lengths=lengths)
    if settings.max_steps and not settings.epochs:
        steps = settings.max_steps
    else:
        steps = (settings.epochs or task.recipe.epochs) * order.steps_per_epoch
    return Course(
        order=order,
        steps=min(steps, settings.max_steps or steps),
        peak_lr=settings.lr or task.recipe.lr,
        warmup=settings.warmup,
        schedule=settings.schedule,
        patience=settings.patience,
        clip=clip_of(task, settings),
    )
