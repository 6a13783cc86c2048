"""The interface between what is trained and the trainer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from kiln.data.splits import DataSplits
from kiln.errors import InputError
from kiln.tasks.blocks import enable_gradient_checkpointing

Tensors = dict[str, Tensor]
"""A batch: each field of the samples, stacked and on the device."""


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """A task's default hyperparameters. Settings that the user gives override them."""

    epochs: int = 10
    """Number of epochs."""
    batch_size: int = 64
    """Global batch size."""
    lr: float = 1e-3
    """Peak learning rate."""
    max_grad_norm: float | None = None
    """Gradient clipping: the maximum norm. By default there is no clipping."""
    clip: float = 0.0
    """Older name of `max_grad_norm`."""


@dataclass(frozen=True)
class SamplePreview:
    """A validation sample as the report shows it."""

    name: str
    """Identifies the sample, for example by its file name."""
    text: str | None = None
    """The sample's text."""
    picture: np.ndarray | None = None
    """Older name of `image`."""
    image: np.ndarray | None = None
    """The sample's image: a uint8 array of height × width × RGB."""


class Task(ABC):
    """A model, its datasets and its loss. A subclass must set `train_set`, and define `build_model` and `loss`."""

    train_set: Any
    """The training dataset: a map-style dataset, or a `kiln.tasks.Source`. A sample is a dict of tensors or numbers,
    or a pair, which becomes the fields `input` and `target`."""
    val_set: Any = None
    """The validation dataset, in the same form."""
    defaults: Defaults = Defaults()
    """The hyperparameters that apply where the user gives none."""
    recipe: Defaults = defaults
    """Older name of `defaults`."""
    goal: tuple[Literal["max", "min"], str] | None = None
    """The metric that selects the best weights, such as `("min", "error")`. By default it is the accuracy if there is
    one, and otherwise the loss."""
    selection: DataSplits | None = None
    """The indexed splits of a built-in task. With them, data problems are reported and changed data is detected."""
    skips_parameters: bool = True
    """Whether a step may leave a trainable parameter unused, as in DDP's `find_unused_parameters`."""
    takes_any_layout: bool = False
    """Whether the model is known to work in the channels-last memory format. If not, that is tested first."""
    rebuilds_frozen: bool = False
    """Whether `build_model` always gives the same frozen weights, so that checkpoints can leave them out."""
    capturable: bool = False
    """Allows CUDA graphs. Set it only if `prepare`, `forward` and `loss` are pure tensor operations, because a replay
    skips their Python code."""
    compile_loss: bool = False
    """Whether `torch.compile` also compiles `loss`. That helps when the model's outputs are large."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Returns the model, on the CPU. The random seed is already set."""

    def prepare(self, batch: Tensors) -> Tensors:
        """Preprocesses a batch on the device, outside autocast: normalization, for example."""
        return batch

    def pad_for_graph(self, batch: Tensors) -> Tensors:
        """Pads batches of many lengths to a few, because each shape needs its own CUDA graph."""
        return batch

    def forward(self, model: nn.Module, batch: Tensors) -> Any:
        """Calls the model, under autocast. The default is `model(batch["input"])`."""
        if "input" not in batch:
            cause = f"the samples have the fields {', '.join(batch)}, and none is called input."
            raise InputError(cause, "give the task a method forward(self, model, batch) that calls the model.")
        return model(batch["input"])

    @abstractmethod
    def loss(self, outputs: Any, batch: Tensors) -> Tensor:
        """Returns the loss per sample, as with `reduction="none"`. The trainer weights and averages it.

        The first dimension is the batch, and any others are averaged.
        """

    def metrics(self, outputs: Any, batch: Tensors) -> Tensors:
        """Returns validation metrics by name, with one value per sample. Each mean is reported as `val_NAME`."""
        return {}

    def class_scores(self, outputs: Any, batch: Tensors) -> tuple[Tensor, Tensor] | None:
        """Returns the logits and labels for the report's confusion matrix, if `metrics` has an `accuracy`.

        The default takes the outputs, and the field `labels`, `label`, `target` or `y`.
        """
        logits = getattr(outputs, "logits", outputs)
        labels = next((batch[name] for name in ("labels", "label", "target", "y") if name in batch), None)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            return None
        fits = isinstance(labels, Tensor) and labels.shape == logits.shape[:1] and not labels.is_floating_point()
        return (logits, labels) if fits and labels is not None else None

    def show_val_samples(self, indexes: list[int]) -> list[SamplePreview]:
        """Returns previews of these validation samples, for the report's list of misclassified samples."""
        return [SamplePreview(f"#{index}") for index in indexes]

    def build_optimizer(
        self, model: nn.Module, *, lr: float, weight_decay: float, fused: bool
    ) -> torch.optim.Optimizer:
        """Returns the optimizer. The default is AdamW, with no weight decay on biases and norms.

        The learning-rate schedule scales the rate of each parameter group.
        """
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
            {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        # fused=False would also turn off the foreach kernels; None keeps them.
        return torch.optim.AdamW([group for group in groups if group["params"]], lr=lr, fused=fused or None)

    def checkpoint_gradients(self, model: nn.Module) -> None:
        """Turns on gradient checkpointing, which recomputes activations in the backward pass to save memory.

        The default applies it to each member of the model's outermost `ModuleList` and `Sequential` containers.
        """
        enable_gradient_checkpointing(model)

    def save_model(self, model: nn.Module, folder: Path) -> None:
        """Writes the final model into an empty folder. Its files are then moved into the run folder."""
        # Copies, because safetensors refuses tied weights.
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))

    def result_files(self) -> list[str]:
        """Returns the file names that `save_model` writes, so that a clash in `--out` is found before training."""
        return ["model.safetensors"] if type(self).save_model is Task.save_model else []

    def describe_data(self) -> dict[str, str]:
        """Returns rows that describe the data. `train` prints them before the plan, and the report shows them."""
        return {}

    def describe(self) -> dict[str, Any]:
        """Returns JSON metadata for `model.json`. Its key `classes` gives the report the class names."""
        return {}

    def identity(self) -> dict[str, Any]:
        """Returns JSON values that must be unchanged for a run to resume, such as a version of the data.

        The settings and the number of samples are always compared.
        """
        if (data := self.selection) is None:
            return {}
        return {
            "classes": data.classes,
            "training data": data.digest(data.train),
            "validation data": data.digest(data.val),
        }


def defaults_of(task: Task) -> Defaults:
    """A task that sets `recipe` may have an unrelated attribute called `defaults`."""
    is_set = isinstance(task.defaults, Defaults) and task.defaults is not Task.defaults
    return task.defaults if is_set else task.recipe
