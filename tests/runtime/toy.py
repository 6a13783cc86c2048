"""A task written against the public interface alone, as a user's would be."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kiln.data.batch import Batch
from kiln.data.loader import read_batch
from kiln.data.sampler import sequential_batches
from kiln.plan import Measurements, Workload, make_plan
from kiln.settings import Settings
from kiln.system.machine import Machine
from kiln.tasks import Defaults, Sample, Task
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from tests.runtime.training import CPU


class Points:
    """Noise whose mean tells its class."""

    def __init__(self, count: int, weights: list[float] | None = None) -> None:
        self.labels = np.arange(count) % 2
        self.points = np.random.default_rng(count).normal(self.labels[:, None, None, None], 1, (count, 8, 4, 4))
        self.weights = weights or [1.0] * count

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        noisy = self.points[index] + rng.normal(0, 0.01, (8, 4, 4))
        return Sample({"x": noisy.astype(np.float32), "y": self.labels[index]}, self.weights[index])


class Toy(Task):
    defaults = Defaults(epochs=2, batch_size=8, lr=0.01)

    def __init__(self, samples: int = 20, *, stateful: bool = False) -> None:
        self.train_set, self.val_set, self.stateful = Points(samples), Points(11), stateful

    def build_model(self) -> nn.Module:
        between = [nn.BatchNorm2d(8), nn.Dropout(0.2)] if self.stateful else []
        return nn.Sequential(nn.Conv2d(8, 8, 3), *between, nn.Tanh(), nn.Flatten(), nn.Linear(32, 2))

    def forward(self, model, batch):
        return model(batch["x"])

    def loss(self, outputs, batch):
        return nn.functional.cross_entropy(outputs.float(), batch["y"], reduction="none")

    def metrics(self, outputs, batch):
        return {"accuracy": outputs.argmax(1) == batch["y"]}


class PlainDescent(Toy):
    """Its update is the gradient itself, which Adam would normalize."""

    def build_optimizer(self, model, *, lr, weight_decay, fused):
        return torch.optim.SGD(model.parameters(), lr=lr)


NORMALIZED = ("layers", "blocks", "transformers", "calls")


class RecomputedCall(nn.Sequential):
    gradient_checkpointing = False

    def __call__(self, inputs):
        call = super().__call__
        return self._gradient_checkpointing_func(call, inputs) if self.gradient_checkpointing else call(inputs)


class Normalized(Toy):
    """Batch norm, checkpointed as a layer, in blocks, by Transformers, or around a block's call as it once did."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def build_model(self) -> nn.Module:
        blocks = [nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Tanh()) for _ in range(4)]
        if self.kind == "transformers":
            from transformers.modeling_layers import GradientCheckpointingLayer

            class Layer(GradientCheckpointingLayer, nn.Sequential):
                pass

            blocks = [Layer(*block) for block in blocks]
        if self.kind == "calls":
            blocks = [RecomputedCall(*block) for block in blocks]
        return nn.Sequential(*(blocks[0] if self.kind == "layers" else blocks), nn.Flatten(), nn.Linear(128, 2))

    def build_optimizer(self, model, *, lr, weight_decay, fused):
        return torch.optim.SGD(model.parameters(), lr=lr, fused=fused)

    def checkpoint_gradients(self, model):
        if self.kind in ("layers", "blocks"):
            super().checkpoint_gradients(model)
            return
        for layer in model[:4]:
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)


def whole(source) -> Batch:
    return read_batch(source, next(sequential_batches(len(source), len(source))))


def engine_for(task: Task, machine: Machine = CPU, **settings) -> Engine:
    workload = Workload(batch_size=len(task.train_set), convolutional=True)
    plan = make_plan(machine, Settings(**settings), Measurements(workload=workload))
    torch.manual_seed(0)
    return Engine(
        task, task.build_model(), Device(plan), plan.variant, lr=0.1, max_grad_norm=settings.get("max_grad_norm", 0)
    )


def flat_weights(model: nn.Module) -> torch.Tensor:
    return torch.cat([tensor.flatten().float().cpu() for tensor in model.state_dict().values()])
