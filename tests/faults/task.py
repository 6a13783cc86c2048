"""The task that the faults befall. Variables shape it, so that its code stays the same from start to start."""

import os
import time
from pathlib import Path

import torch
from torch import nn

import kiln

RANK = os.environ.get("RANK", "0")


class Noisy(torch.utils.data.Dataset):
    def __init__(self, count):
        self.points = torch.randn(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return {"input": self.points[index] + index % 2 + torch.randn(3, 6, 6), "target": index % 2, "index": index}


class Faulty(kiln.Task):
    defaults = kiln.Defaults(batch_size=12, lr=0.01, max_grad_norm=1.0)
    skips_parameters = False

    def __init__(self):
        # Neither divides among the ranks or into batches.
        self.train_set, self.val_set = Noisy(100), Noisy(17)

    def build_model(self):
        stateful = [] if os.environ.get("FAULT_PLAIN") else [nn.BatchNorm2d(8), nn.Dropout(0.2)]
        # Over a megabyte, so that DDP has buckets to rebuild.
        wide = [nn.Linear(128, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 2)]
        return nn.Sequential(nn.Conv2d(3, 8, 3), *stateful, nn.Flatten(), *wide)

    def forward(self, model, batch):
        time.sleep(float(os.environ.get("FAULT_STEP_SECONDS", 0)))
        if Path(f"bug-{RANK}").exists():
            raise ZeroDivisionError("a bug in the task")
        outputs = model(batch["input"])
        if Path(f"tight-{RANK}").exists() and len(batch["input"]) > 3:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")  # stands in for a GPU
        return outputs

    def loss(self, outputs, batch):
        return nn.functional.cross_entropy(outputs, batch["target"], reduction="none")

    def metrics(self, outputs, batch):
        return {"accuracy": outputs.argmax(1) == batch["target"], "index": batch["index"]}

    def build_optimizer(self, model, *, lr, weight_decay, fused):
        # Adam would blow rounding up wherever a gradient is near zero.
        if os.environ.get("FAULT_PLAIN"):
            return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
        return super().build_optimizer(model, lr=lr, weight_decay=weight_decay, fused=fused)
