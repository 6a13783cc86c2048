"""The interface between what is trained and the engine."""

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
"""The samples' fields, stacked, on the device."""


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """A task's defaults for the settings of the same names."""

    epochs: int = 10
    batch_size: int = 64
    lr: float = 1e-3
    max_grad_norm: float | None = None
    """Gradient clipping. By default there is none."""
    clip: float = 0.0
    """The released name of `max_grad_norm`."""


@dataclass(frozen=True)
class SamplePreview:
    """A sample as the report shows it."""

    name: str
    text: str | None = None
    picture: np.ndarray | None = None
    """The released name of `image`."""
    image: np.ndarray | None = None
    """uint8, height × width × RGB."""


class Task(ABC):
    train_set: Any
    """A torch data set whose samples are dicts or (input, target); or a Source."""
    val_set: Any = None
    defaults: Defaults = Defaults()
    """The hyperparameters that apply where the user gives none."""
    recipe: Defaults = defaults
    """The released name of `defaults`."""
    goal: tuple[Literal["max", "min"], str] | None = None
    """The score that tells the best weights. By default it is the accuracy if there is one, and else the loss."""
    selection: DataSplits | None = None
    """The census of the data, where there is one: mistakes in it are reported, and a change is noticed."""
    skips_parameters: bool = True
    """Whether a step may leave some trained parameter unused."""
    takes_any_layout: bool = False
    """Whether the model is known to work in the channels-last layout. If not, that is tried first."""
    rebuilds_frozen: bool = False
    """Whether `build_model` always gives the same frozen weights, so that checkpoints can leave them out."""
    capturable: bool = False
    """Whether a step is tensor operations alone, so that a CUDA graph, which skips its Python code, may replay it."""
    compile_loss: bool = False
    """Whether torch.compile takes in `loss` too. That pays where the outputs are large."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """On the CPU. The seed is already set."""

    def prepare(self, batch: Tensors) -> Tensors:
        """Work on the device before the model, outside autocast, such as normalising."""
        return batch

    def pad_for_graph(self, batch: Tensors) -> Tensors:
        """Each shape needs a CUDA graph of its own, so batches of many lengths are padded to a few."""
        return batch

    def forward(self, model: nn.Module, batch: Tensors) -> Any:
        """Calls the model, under autocast."""
        if "input" not in batch:
            cause = f"the samples have the fields {', '.join(batch)}, and none is called input."
            raise InputError(cause, "give the task a method forward(self, model, batch) that calls the model.")
        return model(batch["input"])

    @abstractmethod
    def loss(self, outputs: Any, batch: Tensors) -> Tensor:
        """Not reduced: its first axis is the samples. The engine weights and averages them."""

    def metrics(self, outputs: Any, batch: Tensors) -> Tensors:
        """For each name, one value for each sample. Their means are reported as `val_NAME`."""
        return {}

    def class_scores(self, outputs: Any, batch: Tensors) -> tuple[Tensor, Tensor] | None:
        """The logits and labels for the report's confusion matrix. It is asked only of a task with an `accuracy`."""
        logits = getattr(outputs, "logits", outputs)
        labels = next((batch[name] for name in ("labels", "label", "target", "y") if name in batch), None)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            return None
        fits = isinstance(labels, Tensor) and labels.shape == logits.shape[:1] and not labels.is_floating_point()
        return (logits, labels) if fits and labels is not None else None

    def show_val_samples(self, indexes: list[int]) -> list[SamplePreview]:
        """For the report's worst mistakes."""
        return [SamplePreview(f"#{index}") for index in indexes]

    def build_optimizer(
        self, model: nn.Module, *, lr: float, weight_decay: float, fused: bool
    ) -> torch.optim.Optimizer:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
            {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        # None, unlike False, leaves torch its multi-tensor kernels.
        return torch.optim.AdamW([group for group in groups if group["params"]], lr=lr, fused=fused or None)

    def checkpoint_gradients(self, model: nn.Module) -> None:
        """Makes the model compute its activations again in the backward pass, in place of keeping them."""
        enable_gradient_checkpointing(model)

    def save_model(self, model: nn.Module, folder: Path) -> None:
        """Writes the result into an empty folder, whose files then move into the run's."""
        # Copies, because safetensors refuses tied weights.
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))

    def result_files(self) -> list[str]:
        """The names that `save_model` writes. A file of the user's under one of them is refused before training."""
        return ["model.safetensors"] if type(self).save_model is Task.save_model else []

    def describe_data(self) -> dict[str, str]:
        """Rows that `train` prints before the plan, and the report shows: what is trained on, and what is left out."""
        return {}

    def describe(self) -> dict[str, Any]:
        """What a user of the weights must know, as JSON; it is saved beside them."""
        return {}

    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to be resumed, as JSON, beside the settings and the number of samples."""
        if (data := self.selection) is None:
            return {}
        return {
            "classes": data.classes,
            "training data": data.digest(data.train),
            "validation data": data.digest(data.val),
        }


def defaults_of(task: Task) -> Defaults:
    """A task written for the name `recipe` may use `defaults` for something else."""
    is_set = isinstance(task.defaults, Defaults) and task.defaults is not Task.defaults
    return task.defaults if is_set else task.recipe
