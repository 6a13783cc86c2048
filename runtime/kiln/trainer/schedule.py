"""A run's steps and epochs, and the hyperparameters that the loop reads."""

import math
from dataclasses import dataclass

from kiln.data.loading.datasets import as_source
from kiln.data.loading.sampler import BatchSampler
from kiln.data.loading.source import lengths_of
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks import Task
from kiln.tasks.task import defaults_of
from kiln.trainer.lr_schedule import learning_rate


@dataclass(frozen=True, kw_only=True)
class TrainSchedule:
    sampler: BatchSampler
    steps: int
    peak_lr: float
    warmup: float
    warmup_steps: int | None = None
    """Overrides `warmup`, which is a fraction of the steps."""
    decay: str
    clip: float = 0
    patience: int | None = None
    val_stride: int = 1
    """A dry run validates on every Nth batch only."""

    @property
    def epochs(self) -> int:
        return self.epoch_of(self.steps)

    def epoch_of(self, step: int) -> int:
        return -(-step // self.sampler.steps_per_epoch)

    def ends_epoch(self, step: int) -> bool:
        return step % self.sampler.steps_per_epoch == 0 or step == self.steps

    def lr(self, step: int) -> float:
        return learning_rate(
            step,
            steps=self.steps,
            peak=self.peak_lr,
            warmup_steps=math.ceil(self.warmup * self.steps) if self.warmup_steps is None else self.warmup_steps,
            decay=self.decay,
        )


def max_grad_norm_of(task: Task, settings: Settings) -> float:
    defaults = defaults_of(task)
    return next(value for value in (settings.clip, defaults.max_grad_norm, defaults.clip) if value is not None)


def make_schedule(task: Task, settings: Settings) -> TrainSchedule:
    if getattr(task, "train_set", None) is None or not (samples := len(source := as_source(task.train_set))):
        raise InputError(f"{type(task).__name__} has no samples to train on.", "set self.train_set in its __init__.")
    batch_size = min(settings.batch_size or defaults_of(task).batch_size, samples)
    lengths = lengths_of(source) if settings.group_by_length else None
    sampler = BatchSampler(samples=samples, batch_size=batch_size, seed=settings.seed, lengths=lengths)
    if settings.max_steps and not settings.epochs:
        steps = settings.max_steps
    else:
        steps = (settings.epochs or defaults_of(task).epochs) * sampler.steps_per_epoch
    return TrainSchedule(
        sampler=sampler,
        steps=min(steps, settings.max_steps or steps),
        peak_lr=settings.lr or defaults_of(task).lr,
        warmup=settings.warmup,
        warmup_steps=settings.warmup_steps,
        decay=settings.schedule,
        patience=settings.patience,
        clip=max_grad_norm_of(task, settings),
    )
