"""One number for each sample."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kiln.settings import Settings
from kiln.settings.objectives import REGRESSION
from kiln.tasks.models.output_layers import output_layers
from kiln.tasks.objectives.base import Objective
from kiln.tasks.task import Tensors


class Regression(Objective):
    """A new head learns standardized labels, since it could never reach a price. Saving folds the scale into it."""

    name = REGRESSION
    problem_type = "regression"
    goal = ("min", "loss")
    metric_names = ("mae", "rmse", "pearson", "spearman")

    def __init__(self, classes: Sequence[str], stored: Mapping[str, Any] | None = None) -> None:
        super().__init__(classes)
        self._mean, self._std = ((stored or {}).get(key, value) for key, value in (("label_mean", 0), ("label_std", 1)))
        self._scale, self._shift = 1.0, 0.0

    def configure(self, labels: np.ndarray, settings: Settings) -> None:
        # Rounded, so that they are the same on every machine.
        self._mean, self._std = (float(f"{each(labels, dtype=np.float64):.7g}") for each in (np.mean, np.std))

    def attach(self, model: nn.Module, *, has_new_head: bool) -> None:
        if has_new_head and (layers := output_layers(model, 1)):
            takes_shift = all(isinstance(layer, nn.Linear) and layer.bias is not None for layer in layers)
            self._scale, self._shift = (self._std, self._mean) if takes_shift else (np.hypot(self._std, self._mean), 0)

    def scaled(self, outputs: Tensor) -> Tensor:
        return outputs.float() * float(self._scale) + self._shift

    @torch.no_grad()
    def finish(self, model: nn.Module) -> None:
        for layer in output_layers(model, 1):
            layer.weight.mul_(self._scale)
            if layer.bias is not None:
                layer.bias.mul_(self._scale).add_(self._shift)
        self._scale, self._shift = 1.0, 0.0

    def loss(self, outputs: Tensor, batch: Tensors, *, training: bool) -> Tensor:
        return ((outputs - batch["labels"]) / self._std).square().mean(1)

    def build_metrics(self) -> dict[str, Any]:
        return {self.name: _scores}

    def predict(self, outputs: Tensor) -> list[dict[str, Any]]:
        return [{"value": value} for value in outputs.flatten().tolist()]

    def show(self, label: Any) -> str:
        return f"{float(label[0]):g}"

    def describe(self) -> dict[str, Any]:
        return {"label_mean": self._mean, "label_std": self._std}


def _scores(outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    from scipy import stats

    predicted, actual = outputs.ravel().astype(np.float64), labels.ravel().astype(np.float64)
    errors = {"mae": np.abs(predicted - actual).mean(), "rmse": np.sqrt(np.square(predicted - actual).mean())}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # constant outputs have no correlation, which NaN says
        return errors | {
            name: correlation(predicted, actual)[0] if len(actual) > 1 else np.nan
            for name, correlation in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr))
        }
