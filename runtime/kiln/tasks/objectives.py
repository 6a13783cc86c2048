"""The built-in objectives: each one's loss, metrics and prediction; and the task that defers to one."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from kiln.data.indexing import IndexedData, overview_of
from kiln.data.splits import DataSplits
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.specs import CAUSAL_LM, CLASSIFICATION, DPO, MULTI_LABEL, REGRESSION, SFT
from kiln.tasks.models.layers import output_layers
from kiln.tasks.task import Task, Tensors

MAX_CLASSES_FOR_AUC = 100
"""AUC needs every probability of every sample, and a sort for each class."""

__all__ = ["OBJECTIVES", "Classification", "Objective", "ObjectiveTask"]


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


class Classification(Objective):
    name = CLASSIFICATION
    problem_type = "single_label_classification"

    def __init__(self, classes: Sequence[str], stored: Mapping[str, Any] | None = None) -> None:
        super().__init__(classes)
        self._has_auc = len(classes) <= MAX_CLASSES_FOR_AUC
        self._smoothing, self._weights = 0.0, tuple[float, ...]()
        self.goal = ("max", "accuracy")
        self.metric_names = ("accuracy", "f1", "precision", "recall", *(["auc"] if self._has_auc else []))

    def configure(self, labels: np.ndarray, settings: Settings) -> None:
        self._smoothing = settings.label_smoothing
        if settings.class_weights:
            counts = np.bincount(labels, minlength=len(self.classes))
            self._weights = tuple((len(labels) / np.count_nonzero(counts) / counts.clip(1)).tolist())
            self.goal = ("max", "f1")  # accuracy would select the weights that neglect the rare classes

    def loss(self, outputs: Tensor, batch: Tensors, *, training: bool) -> Tensor:
        labels, smoothing = batch["labels"], self._smoothing if training else 0.0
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


class MultiLabel(Objective):
    """A label is predicted where its probability is over a half. Accuracy asks for all of a sample's to be right."""

    name = MULTI_LABEL
    problem_type = "multi_label_classification"

    def __init__(self, classes: Sequence[str], stored: Mapping[str, Any] | None = None) -> None:
        super().__init__(classes)
        self._has_auc = len(classes) <= MAX_CLASSES_FOR_AUC
        self._smoothing, self._weights = 0.0, tuple[float, ...]()
        self.goal = ("max", "f1")
        self.metric_names = ("accuracy", "f1", "micro_f1", "precision", "recall", *(["auc"] if self._has_auc else []))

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


OBJECTIVES: dict[str, type[Objective]] = {
    CLASSIFICATION: Classification,
    REGRESSION: Regression,
    MULTI_LABEL: MultiLabel,
    CAUSAL_LM: CausalLanguageModeling,
    SFT: SupervisedFineTuning,
    DPO: DirectPreferenceOptimization,
}
