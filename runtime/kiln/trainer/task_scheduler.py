"""A task's own learning-rate scheduler."""

import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from kiln.errors import InputError
from kiln.tasks import Task


class TaskScheduler:
    def __init__(self, scheduler: LRScheduler, optimizer: Optimizer) -> None:
        self._scheduler, self._optimizer = scheduler, optimizer
        self.follows_metric = isinstance(scheduler, ReduceLROnPlateau)

    @classmethod
    def of(cls, task: Task, optimizer: Optimizer, steps: int) -> "TaskScheduler | None":
        scheduler = task.build_scheduler(optimizer, steps)
        if scheduler is not None and not isinstance(scheduler, LRScheduler):
            cause = f"the task's build_scheduler returned a {type(scheduler).__name__}."
            raise InputError(cause, "return one from torch.optim.lr_scheduler, or from transformers.get_scheduler.")
        return None if scheduler is None else cls(scheduler, optimizer)

    @property
    def lr(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def step(self, count: int = 1) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # fp16 skips optimizer steps
            for _ in range(0 if self.follows_metric else count):
                self._scheduler.step()

    def validated(self, value: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(value)

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict() if self.follows_metric else {}

    def restore(self, state: dict[str, Any], steps: int) -> None:
        """Stepping a new scheduler needs no pickled functions, and fits it to a run that has been extended."""
        if self.follows_metric and state:
            self._scheduler.load_state_dict(state)
        self.step(steps)
