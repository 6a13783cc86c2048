"""Each fast path against the eager step, on a small model of its own, for `kiln check --full`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kiln.data.batch import Batch
from kiln.data.loader import read_batch
from kiln.data.sampler import BatchIndexes, BatchSampler
from kiln.data.vision.augment import DeviceAugment, ImageTransform
from kiln.data.vision.dataset import LabeledImages
from kiln.plan import Measurements, Plan, make_plan
from kiln.plan.compute import why_no_graphs
from kiln.plan.inputs import PlanInputs
from kiln.settings import Settings
from kiln.system.machine import Machine, probe
from kiln.tasks import Task
from kiln.tasks.models.layers import first_line
from kiln.tasks.models.vision import Architecture
from kiln.tasks.objectives import Classification
from kiln.tasks.vision import ImageTask
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from kiln.trainer.planner import measure_workload
from kiln.trainer.trials import (
    ROUNDING,
    Difference,
    StepResults,
    TrialSteps,
    max_pixel_difference,
    open_stores,
    outcome_of,
    step_seconds,
    try_graph,
)

_EAGER: dict[str, Any] = {"precision": "fp32"} | dict.fromkeys(
    ("tf32", "cudnn_autotune", "channels_last", "fused_optimizer", "compile", "cuda_graphs", "data_on_device"), False
)
_BATCH_SIZE, _IMAGE_SIZE, _WIDTH, _CLASSES = 32, 64, 64, 10
_CLIP = 1.0


def run(paths: dict[str, list[str]]) -> dict[str, Any]:
    """`paths` maps each row's name to the settings that it turns on."""
    machine = probe()
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return {"versions": versions, "rows": list(_rows(paths, machine))}


def _rows(paths: dict[str, list[str]], machine: Machine) -> Iterator[dict[str, Any]]:
    for name, switches in paths.items():
        try:
            yield {"path": name} | _compare(switches, machine)
        except Exception as error:
            yield {"path": name, "result": "failed", "detail": first_line(getattr(error, "inner_exception", error))}


def _compare(switches: list[str], machine: Machine) -> dict[str, Any]:
    # Dropout draws different random numbers when compiled, and in another precision or memory format.
    task = _task(dropout=0.1 if switches[-1] in ("cuda_graphs", "data_on_device") else 0.0)
    batch_indexes = BatchSampler(samples=len(task.train_set), batch_size=_BATCH_SIZE, seed=0).batch_indexes(0)
    known = Measurements(workload=measure_workload(task, task.build_model(), batch_indexes, steps=1))

    turned_on: dict[str, Any] = {name: None if name == "precision" else True for name in switches}
    settings = Settings(**_EAGER | turned_on)
    plan, name = make_plan(machine, settings, known), switches[-1]
    if name == "cuda_graphs":
        if refusal := why_no_graphs(PlanInputs(machine, settings, known)):
            return {"result": "not used", "detail": refusal.reason}
        return _compare_graph(task, plan, batch_indexes)
    if (choice := plan.choices()[name]).value in (False, "fp32"):
        return {"result": "not used", "detail": choice.reason}
    reference, eager_seconds = _steps(
        task, make_plan(machine, Settings(**_EAGER), known), read_batch(task.train_set, batch_indexes)
    )
    if plan.data_on_device.value:
        if failure := open_stores(task, batch_indexes, Device(plan)):
            return {"result": "failed", "detail": failure}
        if levels := max_pixel_difference(task.train_set, batch_indexes, Device(plan)):
            return {"result": "differs", "detail": f"its pixels differ from the CPU's by up to {levels} levels"}
    outcome, seconds = _steps(task, plan, read_batch(task.train_set, batch_indexes))
    difference = outcome.against(reference)
    return _row(difference, eager_seconds / seconds, None if difference.is_within(ROUNDING) else str(difference))


def _compare_graph(task: Task, plan: Plan, batch_indexes: BatchIndexes) -> dict[str, Any]:
    device = Device(plan)
    open_stores(task, batch_indexes, device)  # the data_on_device row reports a failure
    batch = read_batch(task.train_set, batch_indexes)
    eager_seconds = _steps(task, plan, batch)[1]
    steps = TrialSteps(task, task.build_model(), device, batch, _CLIP)
    result = try_graph(steps, replace(plan.variant, cuda_graphs=True))
    if not result.difference or not result.step_seconds:
        return {"result": "failed", "detail": result.failure}
    row = _row(result.difference, eager_seconds / result.step_seconds, result.failure)
    is_captured = result.failure or device.target.type == "cuda"
    return row if is_captured else row | {"detail": "static buffers alone: there is no GPU"}


def _row(difference: Difference, speed: float, failure: str | None) -> dict[str, Any]:
    figures = {"loss_difference": difference.loss, "weights_difference": difference.weights, "speed": round(speed, 2)}
    return {"result": "differs" if failure else "ok", "detail": failure or ""} | figures


def _steps(task: Task, plan: Plan, batch: Batch) -> tuple[StepResults, float]:
    engine = Engine(task, task.build_model(), Device(plan), plan.variant, lr=1, max_grad_norm=_CLIP)
    return outcome_of(engine, batch), step_seconds(engine, batch)


def _task(*, dropout: float) -> Task:
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (*rng.integers(40, 200, 2), 3), np.uint8) for _ in range(_BATCH_SIZE)]
    headers = np.array([(*image.shape[:2], False) for image in images])
    data = LabeledImages(images, rng.integers(0, _CLASSES, len(images)), headers)
    return ImageTask(
        Architecture(
            name="check",
            build=lambda *_: _Model(dropout),
            image_size=_IMAGE_SIZE,
            mean=(0.5,) * 3,
            std=(0.25,) * 3,
            lr=1,
        ),
        Classification(list(map(str, range(_CLASSES)))),
        {"train": data},
        view=ImageTransform(size=_IMAGE_SIZE, augment="crop"),
        device_augment=DeviceAugment(flip=True, jitter=0.2, erase=0.1),
    )


class _Model(nn.Module):
    """A convolution, batch norm, attention and a repeated block: what real models are made of."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.stem, self.norm = nn.Conv2d(3, _WIDTH, 8, 8, bias=False), nn.BatchNorm2d(_WIDTH)
        self.blocks = nn.Sequential(_Block(dropout), _Block(dropout))
        self.head = nn.Linear(_WIDTH, _CLASSES)

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = self.norm(self.stem(pixels)).flatten(2).transpose(1, 2).float().contiguous()
        return self.head(self.blocks(tokens)[:, 0])


class _Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self._dropout = dropout

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.attend(self.norm(tokens))[:, None].chunk(3, -1)
        attended = nn.functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self._dropout if self.training else 0.0
        )
        return tokens + nn.functional.dropout(attended[:, 0], self._dropout, self.training)
