"""Any number of labels for each sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from kiln.settings import Settings
from kiln.settings.objectives import MULTI_LABEL
from kiln.tasks.objectives.base import Objective, on_device
from kiln.tasks.objectives.classification import MAX_CLASSES_FOR_AUC, macro_auc, per_class_scores
from kiln.tasks.task import Tensors


class MultiLabel(Objective):
    """A label is predicted where its probability is over a half. Accuracy asks for all of a sample's to be right."""

    name = MULTI_LABEL
    problem_type = "multi_label_classification"

    def __init__(self, classes: Sequence[str], stored: Mapping[str, Any] | None = None) -> None:
        super().__init__(classes)
        self._has_auc = len(classes) <= MAX_CLASSES_FOR_AUC
        self._smoothing, self._weights = 0.0, tuple[float, ...]()
        self.goal = ("max", "f1")
        self.metric_names = ("accuracy", "f1", "micro_f1", "precision", "recall", *["auc"] * self._has_auc)

    def configure(self, labels: np.ndarray, settings: Settings) -> None:
        self._smoothing = settings.label_smoothing
        if settings.class_weights:
            counts = labels.sum(0, np.int64)
            self._weights = tuple(((len(labels) - counts).clip(1) / counts.clip(1)).tolist())

    def loss(self, outputs: Tensor, batch: Tensors, *, training: bool) -> Tensor:
        labels = batch["labels"]
        labels = labels * (1 - self._smoothing) + self._smoothing / 2 if training and self._smoothing else labels
        weights = on_device(self._weights, labels.device) if self._weights and training else None
        losses = nn.functional.binary_cross_entropy_with_logits(
            outputs.float(), labels, pos_weight=weights, reduction="none"
        )
        return losses.mean(1)

    def metrics(self, outputs: Tensor, batch: Tensors) -> Tensors:
        return {"accuracy": ((outputs > 0) == batch["labels"].bool()).all(1)}

    def metric_inputs(self, outputs: Tensor, batch: Tensors) -> tuple[Tensor, Tensor]:
        return outputs.float() if self._has_auc else outputs > 0, batch["labels"].bool()

    def build_metrics(self) -> dict[str, Any]:
        return {self.name: self._scores}

    def predict(self, outputs: Tensor) -> list[dict[str, Any]]:
        rows = (dict(zip(self.classes, row, strict=True)) for row in outputs.float().sigmoid().tolist())
        return [{"labels": [name for name in row if row[name] > 0.5], "probabilities": row} for row in rows]

    def show(self, label: Any) -> str:
        return repr([self.classes[number] for number in np.flatnonzero(np.asarray(label))])

    def _scores(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        from sklearn.metrics import f1_score

        scores = per_class_scores(labels, outputs > 0, np.arange(len(self.classes)), self.classes)
        scores["micro_f1"] = float(f1_score(labels, outputs > 0, average="micro", zero_division=0))
        return scores | ({"auc": macro_auc(labels, outputs)} if self._has_auc else {})
