"""What an objective defines, and the task that defers to one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from kiln.data.indexing import IndexedData
from kiln.data.overview import overview_of
from kiln.data.splits import DataSplits
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.task import Task, Tensors


class Objective(ABC):
    """A loss, its metrics and its predictions, for any model that gives logits."""

    name: ClassVar[str]
    problem_type: ClassVar[str | None] = None
    """Its name in a Transformers config."""
    goal: tuple[Literal["max", "min"], str]
    metric_names: tuple[str, ...]

    def __init__(self, classes: Sequence[str], stored: Mapping[str, Any] | None = None) -> None:
        """`stored` is what `describe` gave, for a model that is already trained."""
        self.classes = list(classes)

    def configure(self, labels: np.ndarray, settings: Settings) -> None:  # noqa: B027
        """Takes what training needs from the training labels and the settings."""

    @abstractmethod
    def loss(self, outputs: Tensor, batch: Tensors, *, training: bool) -> Tensor:
        """Per sample. Label smoothing and class weights apply to training alone."""

    def metrics(self, outputs: Tensor, batch: Tensors) -> Tensors:
        return {}

    def build_metrics(self) -> dict[str, Any]:
        return {}

    def metric_inputs(self, outputs: Tensor, batch: Tensors) -> tuple[Tensor, Tensor]:
        return outputs.float(), batch["labels"]

    def predict(self, outputs: Tensor) -> list[dict[str, Any]]:
        """For each sample, the keys of `kiln predict --json`."""
        raise NotImplementedError(f"{self.name} generates text")

    def show(self, label: Any) -> str:
        return repr(self.classes[int(label)])

    def attach(self, model: nn.Module, *, has_new_head: bool) -> None:  # noqa: B027
        """Called once the model is built."""

    def scaled(self, outputs: Tensor) -> Tensor:
        """The model's outputs, in the labels' unit."""
        return outputs

    def finish(self, model: nn.Module) -> None:  # noqa: B027
        """Called before the model is saved, after which its outputs need no `scaled`."""

    def describe(self) -> dict[str, Any]:
        """For `model.json` and the run's identity."""
        return {}


class ObjectiveTask(Task):
    objective: Objective
    overview: Mapping[str, str] = MappingProxyType({})
    """The first rows of `describe_data`."""
    sanity_val_steps = 0  # the tests cover its evaluation, and the first step should not wait

    def use_objective(self, objective: Objective) -> None:
        self.objective, self.goal = objective, objective.goal

    def use_data(self, data: IndexedData[Any], splits: DataSplits, settings: Settings) -> None:
        self.selection, self.overview = splits, overview_of(data, splits, has_encoding=bool(settings.encoding))

    def loss(self, outputs: Tensor, batch: Tensors) -> Tensor:
        return self.objective.loss(outputs, batch, training=True)

    def eval_step(self, model: nn.Module, batch: Tensors) -> tuple[Tensor, Tensor]:
        outputs = self.forward(model, batch)
        return self.objective.loss(outputs, batch, training=False), outputs

    def metrics(self, outputs: Tensor, batch: Tensors) -> Tensors:
        return self.objective.metrics(outputs, batch)

    def build_metrics(self) -> dict[str, Any]:
        return self.objective.build_metrics()

    def metric_inputs(self, outputs: Tensor, batch: Tensors) -> tuple[Tensor, Tensor]:
        return self.objective.metric_inputs(outputs, batch)

    def identity(self) -> dict[str, Any]:
        return super().identity() | self.objective.describe()


def for_training(kind: type[Objective], classes: Sequence[str], labels: np.ndarray, settings: Settings) -> Objective:
    objective = kind(classes)
    objective.configure(labels, settings)
    names = ("loss", *objective.metric_names)
    if settings.metric and metric_name(settings.metric) not in names:
        raise InputError(
            f"{kind.name} of this data has no metric {settings.metric}.", f"use one of {', '.join(names)}."
        )
    return objective


def metric_name(written: str) -> str:
    """Takes `max:val_f1`, and Transformers' `eval_f1`."""
    return written.rpartition(":")[2].removeprefix("val_").removeprefix("eval_")


@cache  # recreating it would be a blocking host-to-device copy in every step
def on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)
