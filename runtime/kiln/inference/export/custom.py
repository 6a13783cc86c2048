"""The export target for a custom task."""

import json
from collections.abc import Iterator
from itertools import cycle, islice
from typing import cast

from torch import nn

from kiln.data.loading.batch import collate
from kiln.data.loading.datasets import as_source
from kiln.data.loading.loader import read_sample
from kiln.data.loading.sampler import SampleIndex
from kiln.data.loading.source import Sample, Source
from kiln.errors import InputError
from kiln.inference.export.target import ExportTarget, Inputs
from kiln.inference.loading import task_of, with_weights
from kiln.inference.trained_run import TrainedRun
from kiln.tasks.task import overrides

_BATCH_SIZES = (2, 3, 1)
"""For the example input, then for each verification trial."""


def custom_target(run: TrainedRun) -> ExportTarget:
    task = task_of(run)
    if overrides(task, "collate"):
        raise InputError(
            f"the task of {run.folder} has its own collate, which export does not support.",
            "load its weights, and call torch.onnx.export.",
        )
    samples = cycle(_first_samples(cast(Source, as_source(task.train_set))))
    batches = [list(islice(samples, size)) for size in _BATCH_SIZES]
    example, *trials = (collate(batch).tensors for batch in batches)
    shapes = {name: {sample.fields[name].shape for batch in batches for sample in batch} for name in example}

    def call(model: nn.Module, inputs: Inputs) -> object:
        # Copies, since prepare may work in place.
        return task.forward(model, task.prepare({name: tensor.clone() for name, tensor in inputs.items()}))

    classes = run.description.get("classes")
    return ExportTarget(
        model=with_weights(task.build_model(), run),
        call=call,
        example=example,
        trials=trials,
        axes={name: {0: "batch"} | ({1: f"{name}_length"} if len(shapes[name]) > 1 else {}) for name in example},
        metadata={"description": json.dumps(run.description)} | ({"labels": json.dumps(classes)} if classes else {}),
    )


def _first_samples(source: Source) -> list[Sample]:
    def readable() -> Iterator[Sample]:
        for index in range(len(source)):
            if not (sample := read_sample(source, SampleIndex(index, 0, 0, index))).unreadable:
                yield sample

    if samples := list(islice(readable(), sum(_BATCH_SIZES))):
        return samples
    raise InputError("the task's train_set has no readable sample to export with.", "mount its data, as for training.")
