from dataclasses import replace

import torch
from torch import nn

from kiln.settings import Settings
from kiln.tasks import Task
from kiln.trainer.fit import fit
from tests.runtime.training import CPU


class Sequences(list):
    @property
    def lengths(self):
        return [len(sample) for sample in self]


class Deep(Task):
    """Keeps 2 kB for each number of a sample, and a quarter of that with checkpointing."""

    train_set = Sequences([torch.ones(10)] * 63 + [torch.ones(1000)])

    def build_model(self):
        blocks = [nn.Sequential(*[part for _ in range(4) for part in (nn.Linear(32, 32), nn.Tanh())]) for _ in range(4)]
        return nn.Sequential(nn.Unflatten(1, (-1, 1)), nn.Linear(1, 32), *blocks)

    def loss(self, outputs, batch):
        return outputs.square()


def load_within(megabytes, out):
    machine = replace(CPU, memory_bytes=megabytes * 10**6)
    plan = fit(Deep(), Settings(out=out / str(megabytes), max_steps=1, workers=0), machine)["plan"]
    return plan["micro_batch_size"]["value"], plan["gradient_checkpointing"]["value"]


def test_memory_is_sized_on_the_longest_sample(tmp_path):
    assert [load_within(megabytes, tmp_path) for megabytes in (1000, 60, 5)] == [(64, False), (10, False), (2, True)]


def test_a_model_that_uses_torch_func_is_probed(tmp_path):
    class Slopes(Deep):
        def forward(self, model, batch):
            return torch.func.grad(lambda points: model(points).sum())(batch["input"][:, :10])

    plan = fit(Slopes(), Settings(out=tmp_path, max_steps=1, workers=0), CPU)["plan"]
    assert "fits in the memory budget" in plan["micro_batch_size"]["reason"]
