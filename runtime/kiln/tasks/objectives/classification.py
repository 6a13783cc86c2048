"""One class for each sample."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from kiln.settings import Settings
from kiln.settings.objectives import CLASSIFICATION
from kiln.tasks.objectives.base import Objective, on_device
from kiln.tasks.task import Tensors

MAX_CLASSES_FOR_AUC = 100
"""AUC needs every probability of every sample, and a sort for each class."""


class Classification(Objective):
    name = CLASSIFICATION
    problem_type = "single_label_classification"

    def __init__(self, classes: Sequence[str], stored: Mapping[str, Any] | None = None) -> None:
        super().__init__(classes)
        self._has_auc = len(classes) <= MAX_CLASSES_FOR_AUC
        self._smoothing, self._weights = 0.0, tuple[float, ...]()
        self.goal, self.metric_names = (
            ("max", "accuracy"),
            ("accuracy", "f1", "precision", "recall", *["auc"] * self._has_auc),
        )

    def configure(self, labels: np.ndarray, settings: Settings) -> None:
        self._smoothing = settings.label_smoothing
        if settings.class_weights:
            counts = np.bincount(labels, minlength=len(self.classes))
            self._weights = tuple((len(labels) / np.count_nonzero(counts) / counts.clip(1)).tolist())
            self.goal = ("max", "f1")  # accuracy would select the weights that neglect the rare classes

    def loss(self, outputs: Tensor, batch: Tensors, *, training: bool) -> Tensor:
        labels, smoothing = batch["labels"], self._smoothing * training
        losses = nn.functional.cross_entropy(outputs.float(), labels, reduction="none", label_smoothing=smoothing)
        return losses * on_device(self._weights, labels.device)[labels] if self._weights and training else losses

    def metrics(self, outputs: Tensor, batch: Tensors) -> Tensors:
        return {"accuracy": outputs.argmax(1) == batch["labels"]}

    def metric_inputs(self, outputs: Tensor, batch: Tensors) -> tuple[Tensor, Tensor]:
        return outputs.float() if self._has_auc else outputs.argmax(1), batch["labels"]

    def build_metrics(self) -> dict[str, Any]:
        return {self.name: self._scores}

    def predict(self, outputs: Tensor) -> list[dict[str, Any]]:
        rows = (dict(zip(self.classes, row, strict=True)) for row in outputs.float().softmax(1).tolist())
        return [
            {"label": label, "probability": row[label], "probabilities": row}
            for row in rows
            for label in [max(row, key=row.__getitem__)]
        ]

    def _scores(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        from scipy.special import log_softmax

        predicted = outputs.argmax(1) if self._has_auc else outputs
        seen = np.union1d(labels, predicted)
        scores = per_class_scores(labels, predicted, seen, self.classes)
        if not self._has_auc:
            return scores
        # In logs and in float64, since confident probabilities would round to ties.
        ranked = log_softmax(outputs.astype(np.float64), axis=1)
        return scores | {"auc": macro_auc(labels[:, None] == np.arange(len(self.classes)), ranked)}


def per_class_scores(labels: np.ndarray, predicted: np.ndarray, seen: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """The macro averages over the classes `seen`, and the scores of each."""
    from sklearn.metrics import precision_recall_fscore_support

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that many classes may be a regression
        precision, recall, f1, support = precision_recall_fscore_support(
            labels, predicted, labels=seen, zero_division=0
        )
    columns = {"f1": f1, "precision": precision, "recall": recall}
    per_class = {
        classes[number]: {name: float(column[at]) for name, column in columns.items()} | {"samples": int(support[at])}
        for at, number in enumerate(seen)
    }
    return {name: float(column.mean()) for name, column in columns.items()} | {"per_class": per_class}


def macro_auc(is_member: np.ndarray, scores: np.ndarray) -> float:
    """One against the rest, over the classes that have samples on both sides."""
    from sklearn.metrics import roc_auc_score

    defined = np.flatnonzero(is_member.any(0) & ~is_member.all(0) & np.isfinite(scores).all(0))
    return float(np.mean([roc_auc_score(is_member[:, at], scores[:, at]) for at in defined] or np.nan))
