"""A task's own learning-rate scheduler."""

import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from kiln.errors import InputError
from kiln.tasks import Task
from kiln.tasks.task import overrides


class TaskScheduler:
    def __init__(self, scheduler: LRScheduler, optimizer: Optimizer) -> None:
        self._scheduler, self._optimizer = scheduler, optimizer
        self._first_rates = [group["lr"] for group in optimizer.param_groups]
        self.follows_metric = isinstance(scheduler, ReduceLROnPlateau)

    @classmethod
    def of(cls, task: Task, optimizer: Optimizer, steps: int) -> "TaskScheduler | None":
        scheduler = task.build_scheduler(optimizer, steps) if overrides(task, "build_scheduler") else None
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

    def validated(self, metrics: dict[str, float], goal: tuple[str, str]) -> None:
        if not isinstance(scheduler := self._scheduler, ReduceLROnPlateau):
            return
        if scheduler.mode != goal[0] and (scheduler.mode == "max" or "loss" not in metrics):
            cause = f"ReduceLROnPlateau has the mode {scheduler.mode!r}, and the goal is the {goal[0]} of {goal[1]}."
            raise InputError(cause, f"pass it mode={goal[0]!r}.")
        scheduler.step(metrics[goal[1] if scheduler.mode == goal[0] else "loss"])

    def state_dict(self) -> dict[str, Any]:
        if not self.follows_metric:
            return {}
        rates = [
            (group["lr"], first) for group, first in zip(self._optimizer.param_groups, self._first_rates, strict=True)
        ]
        return {"scheduler": self._scheduler.state_dict(), "rates": rates}

    def restore(self, state: dict[str, Any] | None, steps: int) -> None:
        """Stepping a new scheduler needs no pickled functions, and fits it to a run that has been extended."""
        if self.follows_metric and state:
            self._scheduler.load_state_dict(state["scheduler"])
            for group, (rate, first) in zip(self._optimizer.param_groups, state["rates"], strict=False):
                group["lr"] = rate if group["lr"] == first else group["lr"] * rate / first  # --lr may have changed
        self.step(steps)
