"""Sizes the work without running it."""

from dataclasses import replace

from torch import nn

from kiln.data.datasets import DatasetSource, as_source
from kiln.data.loader import read_samples
from kiln.data.order import Draw
from kiln.data.pictures import PictureSource
from kiln.plan import Workload
from kiln.tasks import Task


def size_up(task: Task, model: nn.Module, draws: list[Draw], steps: int, epochs: float = 1) -> Workload:
    """`draws` is this rank's part of a batch."""
    source = as_source(task.train_set)
    (sample,) = read_samples(source, draws[:1])
    return replace(
        size_of_model(model),
        steps=steps,
        epochs=epochs,
        decodes_pictures=isinstance(source, PictureSource) and source.reads_files,
        batch_size=len(draws),
        batch_bytes=len(draws) * sum(field.nbytes for field in sample.fields.values()),
        read_in_processes=isinstance(source, DatasetSource),
    )


def size_of_model(model: nn.Module) -> Workload:
    return Workload(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        convolutional=any(isinstance(module, nn.Conv2d) for module in model.modules()),
    )
