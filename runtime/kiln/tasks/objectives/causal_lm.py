"""A language model's objectives. The model's outputs are sums over each sequence's trained tokens."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from kiln.settings import Settings
from kiln.settings.objectives import CAUSAL_LM, DPO, SFT
from kiln.tasks.objectives.base import Objective
from kiln.tasks.task import Tensors


class CausalLanguageModeling(Objective):
    """A sample's weight is its number of trained tokens, so the loss is a mean over tokens."""

    name = CAUSAL_LM
    goal = ("min", "loss")
    metric_names = ("accuracy", "perplexity")

    def loss(self, outputs: Any, batch: Tensors, *, training: bool) -> Tensor:
        return -outputs["log_probability"] / batch["counts"].clamp(min=1)

    def metrics(self, outputs: Any, batch: Tensors) -> Tensors:
        return {"accuracy": outputs["correct"] / batch["counts"].clamp(min=1)}

    def build_metrics(self) -> dict[str, Any]:
        return {"perplexity": _perplexity}

    def metric_inputs(self, outputs: Any, batch: Tensors) -> tuple[Tensor, Tensor]:
        is_real = batch["weights"] > 0
        return (outputs["log_probability"] * is_real).sum(0, keepdim=True), batch["weights"].sum(0, keepdim=True)


class SupervisedFineTuning(CausalLanguageModeling):
    """The same, with the assistant's tokens alone."""

    name = SFT


class DirectPreferenceOptimization(Objective):
    """Rafailov et al., 2023. Each sample has a chosen and then a rejected sequence."""

    name = DPO
    goal = ("min", "loss")
    metric_names = ("accuracy", "margin")
    beta = Settings.dpo_beta

    def configure(self, labels: np.ndarray, settings: Settings) -> None:
        self.beta = settings.dpo_beta

    def loss(self, outputs: Any, batch: Tensors, *, training: bool) -> Tensor:
        return -nn.functional.logsigmoid(self._margins(outputs))

    def metrics(self, outputs: Any, batch: Tensors) -> Tensors:
        return {"accuracy": (margins := self._margins(outputs)) > 0, "margin": margins}

    def _margins(self, outputs: Tensors) -> Tensor:
        """By how much the chosen answer's reward exceeds the rejected one's."""
        rewards = self.beta * (outputs["log_probability"] - outputs["reference"])
        return rewards[0::2] - rewards[1::2]


def _perplexity(log_probabilities: np.ndarray, tokens: np.ndarray) -> float:
    return float(np.exp(min(700, -log_probabilities.sum(dtype=float) / max(1, tokens.sum(dtype=float)))))
