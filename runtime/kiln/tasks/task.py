"""The interface between what is trained and the trainer, and its default optimizer and checkpointing."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn, optim
from torch.utils.checkpoint import checkpoint

from kiln.data.batch import BatchSource, CollatedSource, as_fields, as_source, collate
from kiln.data.sampler import Sample, Source
from kiln.data.splits import DataSplits
from kiln.errors import InputError
from kiln.plan.inputs import PackingFacts
from kiln.settings.specs import OPTIMIZERS

_MOST_PARAMETERS_TRIED = 10**8

Tensors = dict[str, Tensor]
"""A batch: each field of the samples, stacked and on the device. With `collate`, fields may be lists and dicts too."""


def blocks_of(model: nn.Module) -> Iterator[nn.Module]:
    """The children of its outermost ModuleList and Sequential containers that have parameters."""
    for child in model.children():
        is_member = isinstance(model, nn.ModuleList | nn.Sequential)
        if is_member and not isinstance(child, nn.ModuleList | nn.ModuleDict):  # those are never called
            if next(child.parameters(), None) is not None:
                yield child
        else:
            yield from blocks_of(child)


def enable_gradient_checkpointing(model: nn.Module) -> None:
    """Patches each block's `forward`, since a wrapper module would change the state dict's keys."""
    for block in blocks_of(model):
        if getattr(block.forward, "func", None) is not _recomputed:
            block.forward = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, **options)


def protect_buffers(model: nn.Module) -> None:
    """Keeps a recomputed forward pass from updating batch norm's statistics, or any other buffer, a second time.

    Call it before checkpointing is turned on. It patches the layers, so it holds for any library's checkpointing.
    """
    for layer in list(model.modules())[1:]:
        if next(layer.buffers(recurse=False), None) is not None and "_has_protected_buffers" not in vars(layer):
            # Not the bound method, for each of which torch.compile would compile its block again.
            forward = vars(layer).get("forward") or partial(type(layer).forward, layer)
            vars(layer).update(forward=with_protected_buffers(layer, forward), _has_protected_buffers=True)


def with_protected_buffers(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` that works on copies of the module's buffers when the backward pass calls it."""
    return update_wrapper(partial(_protected, module, forward), forward, updated=())


def _protected(module: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    # A compiled graph that recomputes a layer updates its buffers only once.
    if torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1:
        return forward(*arguments, **options)
    held = [(layer, name, buffer) for layer in module.modules() for name, buffer in layer.named_buffers(recurse=False)]
    try:
        for layer, name, buffer in held:
            layer._buffers[name] = buffer.clone()
        return forward(*arguments, **options)
    finally:
        for layer, name, buffer in held:
            layer._buffers[name] = buffer


def release_checkpointing(model: nn.Module) -> None:
    """Undoes both patches, so that a model which is pickled whole holds nothing of torchkiln's."""
    for layer in model.modules():
        vars(layer).pop("_has_protected_buffers", None)
        while getattr(forward := vars(layer).get("forward"), "func", None) in (_recomputed, _protected):
            vars(layer)["forward"] = cast(partial[Any], forward).args[-1]


def _sgd(groups: list[dict[str, Any]], **options: Any) -> optim.Optimizer:
    optimizer = optim.SGD(groups, momentum=0.9, nesterov=True, **options)
    # The fused kernel would leave them uninitialized if fp16 skips the first step, or if a gradient first comes later.
    for group in groups:
        optimizer.state.update({weight: {"momentum_buffer": torch.zeros_like(weight)} for weight in group["params"]})
    return optimizer


_FROM_TORCH: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": optim.AdamW,
    "adam": optim.Adam,
    "sgd": _sgd,
    "rmsprop": optim.RMSprop,
}


def make_optimizer(name: str, model: nn.Module, *, lr: float, weight_decay: float, fused: bool) -> optim.Optimizer:
    """Biases and norms get no weight decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if name in _FROM_TORCH:
        # fused=False would also turn off the foreach kernels; None keeps them.
        return _FROM_TORCH[name](
            groups, lr=lr, **({"fused": fused or None} if OPTIMIZERS[name].has_fused_kernel else {})
        )
    library = "bitsandbytes" if name == "adamw-8bit" else "timm"
    if not find_spec(library):
        raise InputError(f"--optimizer {name} needs {library}, which is not installed.", f"pip install {library}")
    if library == "bitsandbytes":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, lr=lr)
    from timm.optim import create_optimizer_v2

    return create_optimizer_v2(groups, name, lr=lr)


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """A task's default hyperparameters. Settings that the user gives override them."""

    epochs: int = 10
    """Number of epochs."""
    batch_size: int = 64
    """Global batch size."""
    lr: float = 1e-3
    """Peak learning rate."""
    max_grad_norm: float = 0.0
    """Gradient clipping: the maximum norm, or 0 for none."""


@dataclass(frozen=True)
class SamplePreview:
    """A validation sample as the report shows it."""

    name: str
    """Identifies the sample, for example by its file name."""
    text: str | None = None
    """The sample's text."""
    image: np.ndarray | None = None
    """The sample's image: a uint8 array of height × width × RGB."""


class Task(ABC):
    """A model, its datasets and its loss. A subclass must set `train_set`, and define `build_model` and `loss`."""

    train_set: Any
    """The training dataset: a map-style dataset, or a `kiln.tasks.Source`. A sample is a dict of tensors or numbers,
    or a pair, which becomes the fields `input` and `target`. With `collate`, it can be anything."""
    val_set: Any = None
    """The validation dataset, in the same form."""
    test_set: Any = None
    """The test dataset, which is scored once, with the weights that are saved."""
    defaults: Defaults = Defaults()
    """The hyperparameters that apply where the user gives none."""
    goal: tuple[Literal["max", "min"], str] | None = None
    """The metric that selects the best weights, such as `("min", "error")`. By default it is the accuracy if there is
    one, and otherwise the loss. `--metric` overrides it."""
    sanity_val_steps: int = 2
    """Validation batches that are evaluated before training, so that a mistake in the evaluation shows at once."""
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
    warms_up_once: bool = False
    """Whether a new shape can be captured with no eager step before it, so that the graphs need no second copy of the
    activations. Set it only if nothing is tuned or cached for each shape, as cuDNN's convolutions are."""
    compile_loss: bool = False
    """Whether `torch.compile` also compiles `loss`. That helps when the model's outputs are large."""
    saves_from_device: bool = False
    """Whether `save_model` gets the model on its device. By default it is first moved to the CPU."""
    evaluates_in_bf16: bool = False
    """Whether `kiln eval` uses bf16 on a GPU that has it, because the model may not fit in fp32."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Returns the model, on the CPU. The random seed is already set."""

    def collate(self, samples: list[Any]) -> Any:
        """Makes a batch of the dataset's samples, in the data loader's workers. The default stacks them.

        It returns a dict, or a pair. Each tensor or list in it has one entry per sample, so that the trainer can split
        it for gradient accumulation. Transformers' data collators fit.
        """
        return collate([Sample(as_fields(sample)) for sample in samples]).tensors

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

        The first dimension is the batch, and any others are averaged. With `loss_weights`, it may instead return a
        scalar, such as `outputs.loss`.
        """

    def loss_weights(self, batch: Tensors) -> Tensor | float:
        """Returns each sample's weight in the loss, for a batch on the CPU: what a scalar loss is a mean over.

        That is 1 for a mean over samples, and `(batch["labels"] != -100).sum(1)` for a mean over tokens. With it,
        gradient accumulation and several GPUs give the mean over the whole batch.
        """
        return 1

    def eval_step(self, model: nn.Module, batch: Tensors) -> tuple[Tensor | None, Any]:
        """Returns the loss and the outputs of a validation batch. The default calls `forward` and `loss`.

        Override it to generate, for example. The loss may be None, if `goal` names a metric.
        """
        outputs = self.forward(model, batch)
        return self.loss(outputs, batch), outputs

    def metrics(self, outputs: Any, batch: Tensors) -> Tensors:
        """Returns validation metrics by name, with one value per sample. Each mean is reported as `val_NAME`."""
        return {}

    def build_metrics(self) -> Mapping[str, Any]:
        """Returns metrics over the whole validation set by name: `torchmetrics` objects, or functions.

        An object is updated with `metric_inputs`, and merged across ranks. A function is called once, with those of all
        samples as numpy arrays or lists. A metric that gives a dict reports each of its keys.
        """
        return {}

    def metric_inputs(self, outputs: Any, batch: Tensors) -> tuple[Any, ...]:
        """Returns a batch's arguments for the metrics of `build_metrics`. The batch has no padding samples.

        The default is the outputs or their `logits`, and the field `labels`, `label`, `target` or `y`.
        """
        if (labels := _labels_of(batch)) is None:
            cause = f"the samples have the fields {', '.join(batch)}, and none is called labels or target."
            raise InputError(cause, "give the task a method metric_inputs(self, outputs, batch).")
        return getattr(outputs, "logits", outputs), labels

    def class_scores(self, outputs: Any, batch: Tensors) -> tuple[Tensor, Tensor] | None:
        """Returns the logits and labels for the report's confusion matrix, if `metrics` has an `accuracy`.

        The default takes the outputs, and the field `labels`, `label`, `target` or `y`.
        """
        logits, labels = getattr(outputs, "logits", outputs), _labels_of(batch)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            return None
        fits = isinstance(labels, Tensor) and labels.shape == logits.shape[:1] and not labels.is_floating_point()
        return (logits, labels) if fits and labels is not None else None

    def show_val_samples(self, indexes: list[int]) -> list[SamplePreview]:
        """Returns previews of these validation samples, for the report's list of misclassified samples."""
        return [SamplePreview(f"#{index}") for index in indexes]

    def sample_answers(self, model: nn.Module) -> dict[str, str]:
        """Returns a few prompts, each with the model's answer. They are shown from before and after training."""
        return {}

    def build_optimizer(
        self, model: nn.Module, *, lr: float, weight_decay: float, fused: bool
    ) -> torch.optim.Optimizer:
        """Returns the optimizer. The default is AdamW, with no weight decay on biases and norms.

        The learning-rate schedule scales the rate of each parameter group.
        """
        return make_optimizer("adamw", model, lr=lr, weight_decay=weight_decay, fused=fused)

    def build_scheduler(
        self, optimizer: torch.optim.Optimizer, steps: int
    ) -> torch.optim.lr_scheduler.LRScheduler | None:
        """Returns a learning-rate scheduler for a run of `steps` optimizer steps, in place of `--schedule`.

        It is stepped after every optimizer step; `ReduceLROnPlateau` after every validation, with the goal's metric
        if its `mode` is the goal's direction, and otherwise with the loss.
        """
        return None

    def checkpoint_gradients(self, model: nn.Module) -> None:
        """Turns on gradient checkpointing, which recomputes activations in the backward pass to save memory.

        The default applies it to each member of the model's outermost `ModuleList` and `Sequential` containers.
        """
        enable_gradient_checkpointing(model)

    def estimate_peak_memory(self, samples: int, *, checkpointing: bool) -> int | None:
        """Returns one GPU's peak bytes for a micro-batch of the longest samples, or None if that is not known.

        With `--fsdp` the micro-batch size comes from it, because a sharded model cannot be tried on one GPU.
        """
        return None

    def packing_facts(self) -> PackingFacts | None:
        """Returns how the batches of a task on token sequences are laid out, once the model is built.

        The plan then reports the packing, and sizes the micro-batches by their tokens.
        """
        return None

    def eval_batch_size(self, *, on_gpu: bool) -> int:
        """Returns the default batch size of `kiln eval`."""
        return min(32, self.defaults.batch_size)

    def save_model(self, model: nn.Module, folder: Path) -> None:
        """Writes the final model into an empty folder. Its files are then moved into the run folder.

        The default writes `model.safetensors`, and calls `save_pretrained` for a model that has it.
        """
        if save_pretrained := getattr(model, "save_pretrained", None):
            save_pretrained(folder)
        if (folder / "model.safetensors").exists():
            with safetensors.safe_open(folder / "model.safetensors", "pt") as saved:
                if set(saved.keys()) == set(model.state_dict()):  # or `load_state_dict` would miss tied weights
                    return
        # Copies, because safetensors refuses tied weights.
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))

    def try_saving(self, model: nn.Module, folder: Path) -> None:
        """Called before the first step with a scratch folder, so that a failure to save costs no training time.

        It must leave the model as it is. The default passes a copy to your own `save_model`, unless the model has over
        100 million parameters or `sanity_val_steps` is 0.
        """
        is_small = sum(weight.numel() for weight in model.parameters()) <= _MOST_PARAMETERS_TRIED
        if overrides(self, "save_model") and self.sanity_val_steps and is_small:
            try:
                copied = copy.deepcopy(model)
            except Exception:  # not every model can be copied
                return
            self.save_model(copied if self.saves_from_device else copied.cpu(), folder)

    def load_model(self, folder: Path) -> nn.Module | None:
        """Loads what `save_model` wrote, as its users will. If you define it, the saved model is checked.

        Its `outputs_to_compare` must be those of the trained model, within 5% of what training changed in them.
        `kiln eval` and `kiln export` load the model with it too.
        """
        return None

    def outputs_to_compare(self, model: nn.Module, batch: Tensors) -> Tensor:
        """Returns the outputs by which the untrained, the trained and the saved model are compared, in fp32.

        The batch has a few validation samples. The default is what `forward` returns, or its `logits`.
        """
        outputs = self.forward(model, self.prepare(batch))
        return getattr(outputs, "logits", outputs)

    def save_in_fp32(self, folder: Path) -> bool:
        """Called if the saved model fails that check. Returns whether it has saved it again, in higher precision."""
        return False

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


def overrides(task: Task, method: str) -> bool:
    """A task may have an unrelated attribute of that name, such as a tensor called `loss_weights`."""
    own = getattr(task, method)
    return callable(own) and getattr(own, "__func__", own) is not getattr(Task, method)


def source_of(task: Task, dataset: Any) -> Source | BatchSource:
    """One of the task's datasets, as the loader reads it."""
    if overrides(task, "loss_weights"):
        return CollatedSource(dataset, task.collate, task.loss_weights)
    return CollatedSource(dataset, task.collate, lambda batch: 1) if overrides(task, "collate") else as_source(dataset)


def _labels_of(batch: Tensors) -> Any:
    return next((batch[name] for name in ("labels", "label", "target", "y") if name in batch), None)
