"""A run's steps and epochs, its learning-rate schedule, and the hyperparameters that the loop needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from kiln.data.sampler import BatchSampler, lengths_of
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.specs import OPTIMIZERS
from kiln.settings.value_types import seconds_of
from kiln.tasks import Task
from kiln.tasks.task import Defaults, source_of

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1,
}


def learning_rate(step: int, *, steps: int, peak: float, warmup_steps: int, decay: str) -> float:
    """A function of the step (from 1), so there is no scheduler state to save. It is never zero."""
    if step <= warmup_steps:
        return peak * step / warmup_steps
    return peak * _DECAYS[decay]((step - warmup_steps - 1) / (steps - warmup_steps))


@dataclass(frozen=True, kw_only=True)
class TrainSchedule:
    sampler: BatchSampler
    steps: int
    peak_lr: float
    warmup: float
    warmup_steps: int | None = None
    """Overrides `warmup`, which is a fraction of the steps."""
    decay: str
    max_grad_norm: float = 0
    patience: int | None = None
    eval_every: int | str | None = None
    metric: str | None = None
    is_dry_run: bool = False
    val_stride: int = 1
    """A dry run validates on every Nth batch only."""

    @property
    def epochs(self) -> int:
        return self.epoch_of(self.steps)

    def epoch_of(self, step: int) -> int:
        return -(-step // self.sampler.steps_per_epoch)

    @cached_property
    def eval_seconds(self) -> float:
        return seconds_of(self.eval_every) if isinstance(self.eval_every, str) else math.inf

    @property
    def eval_steps(self) -> int:
        """With an interval of time, only the last step is sure to be validated."""
        return self.steps if isinstance(self.eval_every, str) else self.eval_every or self.sampler.steps_per_epoch

    @property
    def validations(self) -> int:
        return -(-self.steps // self.eval_steps)

    def validates_after(self, step: int) -> bool:
        return step % self.eval_steps == 0 or step == self.steps

    def lr(self, step: int) -> float:
        return learning_rate(
            step,
            steps=self.steps,
            peak=self.peak_lr,
            warmup_steps=math.ceil(self.warmup * self.steps) if self.warmup_steps is None else self.warmup_steps,
            decay=self.decay,
        )


def max_grad_norm_of(task: Task, settings: Settings) -> float:
    return task.defaults.max_grad_norm if settings.max_grad_norm is None else settings.max_grad_norm


def make_schedule(task: Task, settings: Settings) -> TrainSchedule:
    if isinstance(getattr(task, "recipe", None), Defaults):  # ignoring it would train with other hyperparameters
        raise InputError(f"{type(task).__name__} sets recipe, which has no effect.", "rename it to defaults.")
    if getattr(task, "train_set", None) is None or not (samples := len(source := source_of(task, task.train_set))):
        raise InputError(f"{type(task).__name__} has no samples to train on.", "set self.train_set in its __init__.")
    batch_size = min(settings.batch_size or task.defaults.batch_size, samples)
    # Packed batches have no padding for grouping to save.
    lengths = lengths_of(source) if settings.group_by_length and getattr(source, "groups_by_length", True) else None
    sampler = BatchSampler(samples=samples, batch_size=batch_size, seed=settings.seed, lengths=lengths)
    if settings.max_steps and not settings.epochs:
        steps = settings.max_steps
    else:
        steps = (settings.epochs or task.defaults.epochs) * sampler.steps_per_epoch
    factor = OPTIMIZERS[settings.optimizer].lr_factor
    return TrainSchedule(
        sampler=sampler,
        steps=min(steps, settings.max_steps or steps),
        peak_lr=settings.lr or float(f"{task.defaults.lr * factor:.3g}" if factor != 1 else task.defaults.lr),
        warmup=settings.warmup,
        warmup_steps=settings.warmup_steps,
        decay=settings.schedule,
        patience=settings.patience,
        eval_every=settings.eval_every,
        metric=settings.metric,
        max_grad_norm=max_grad_norm_of(task, settings),
    )
