"""Sizes the work without running it."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kiln.data.batch import DatasetSource
from kiln.data.loader import read_batch
from kiln.data.sampler import BatchIndexes
from kiln.data.vision.dataset import ImageSource
from kiln.plan import Workload
from kiln.tasks import Task
from kiln.tasks.task import overrides, source_of
from kiln.trainer.torch_compile import layers_to_compile
from kiln.trainer.trials import image_bytes, stored_bytes

_WIDEST_CHANNEL_BLOCK = 16


def measure_workload(task: Task, model: nn.Module, draws: BatchIndexes, steps: int, epochs: float = 1) -> Workload:
    """`draws` is this rank's part of a batch."""
    source = source_of(task, task.train_set)
    fields = read_batch(source, draws[:1]).tensors
    sample_bytes = sum(leaf.nbytes for leaf in tree_leaves(fields) if isinstance(leaf, Tensor))
    if isinstance(source, ImageSource):  # on their way to the store, images are whole
        sample_bytes = max(sample_bytes, stored_bytes(source) // len(source))
    return replace(
        size_of_model(model),
        steps=steps,
        epochs=epochs,
        decodes_pictures=isinstance(source, ImageSource) and source.reads_files,
        batch_size=len(draws),
        batch_bytes=len(draws) * sample_bytes,
        read_in_processes=isinstance(source, DatasetSource),
        image_bytes=image_bytes(task),
        resident_bytes=sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in model.parameters()),
        is_capturable=task.capturable,
        warms_up_once=task.warms_up_once,
        graph_obstacle=_graph_obstacle(task, fields),
        packing=task.packing_facts(),
        compiled_layers=layers_to_compile(model),
    )


def _graph_obstacle(task: Task, fields: dict[str, Any]) -> str | None:
    if overrides(task, "build_scheduler"):
        return "the task's scheduler may change more than the learning rate, which a replay would miss"
    odd = next((name for name, value in fields.items() if not isinstance(value, Tensor)), None)
    return odd and f"they need batches of tensors alone, and {odd!r} is a {type(fields[odd]).__name__}"


def size_of_model(model: nn.Module) -> Workload:
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    return Workload(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        convolutional=bool(convolutions),
        has_narrow_strided_conv=any(map(_is_narrow_and_strided, convolutions)),
    )


def _is_narrow_and_strided(conv: nn.Conv2d) -> bool:
    """See https://github.com/uxlfoundation/oneDNN/issues/6035. Depthwise convolutions take another kernel."""
    is_depthwise = 1 < conv.groups == conv.in_channels
    is_narrow = not is_depthwise and conv.in_channels // conv.groups < _WIDEST_CHANNEL_BLOCK
    return conv.kernel_size == (1, 1) and max(conv.stride) > 1 and is_narrow
