"""The confusion matrix of a validation, and its most confident mistakes."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kiln.trainer.strategy import Strategy

_WORST = 24


def predictions_of(scores: Tensor, labels: Tensor) -> Tensor:
    """A row for each sample: its label, the prediction and the confidence in that. Nothing waits for the device."""
    confidence, predicted = scores.float().softmax(1).max(1)
    return torch.stack([labels.double(), predicted.double(), confidence.double()], 1)


class ConfusionMatrix:
    def __init__(self) -> None:
        self._rows: list[Tensor] = []
        self._indexes: list[int] = []

    def add(self, indexes: np.ndarray, rows: list[Tensor]) -> None:
        if sum(map(len, rows)) == len(indexes):
            self._rows += rows
            self._indexes += indexes.tolist()

    def of_all_ranks(self, strategy: Strategy) -> dict[str, Any] | None:
        """The confusion matrix's cells that are not empty, and the most confident mistakes."""
        rows = torch.cat(self._rows).cpu().numpy() if self._rows else np.zeros((0, 3))
        counted = rows[:, 0] >= 0
        rows, indexes = rows[counted], np.array(self._indexes, int)[counted]
        pairs = Counter(map(tuple, rows[:, :2].astype(int).tolist()))
        wrong = np.flatnonzero(rows[:, 0] != rows[:, 1])
        worst = [
            {"index": int(indexes[at]), "label": int(label), "predicted": int(predicted), "confidence": confidence}
            for at in wrong[np.argsort(-rows[wrong, 2], kind="stable")[:_WORST]]
            for label, predicted, confidence in [rows[at].tolist()]
        ]
        gathered = strategy.all_gather((pairs, worst))
        pairs = sum((own for own, _ in gathered), Counter())
        worst = sorted((each for _, own in gathered for each in own), key=lambda each: -each["confidence"])
        cells = [[*pair, count] for pair, count in sorted(pairs.items())]
        return {"confusion": cells, "worst": worst[:_WORST]} if cells else None
