"""A task with the fault that PATIENT names, or none. It runs on a GPU too."""

import os
import time

import torch
from torch import nn

import kiln

FAULT = os.environ.get("PATIENT", "")
MEGABYTE = 2**18
KEPT = []


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if FAULT == "slow-data":
            time.sleep(0.05)
        if FAULT == "hoarding-data":
            KEPT.append(torch.ones(MEGABYTE))
        return torch.randn(4), index % 2


class FaultyTask(kiln.Task):
    defaults = kiln.Defaults(batch_size=2)
    train_set = Points()
    steps = 0

    def build_model(self):
        return nn.Linear(4, 2)

    def forward(self, model, batch):
        self.steps, device = self.steps + 1, batch["input"].device
        time.sleep(0.02)
        # Every task takes and frees more than the leak's size, and fills a cache at first.
        passing = torch.ones(self.steps * 7919 % 40 * MEGABYTE, device=device)
        if FAULT == "leak" or self.steps < 6:
            KEPT.append(torch.ones((20 if self.steps < 6 else 3) * MEGABYTE, device=device))
        if FAULT == "too-large" and self.steps > 5:
            torch.empty(2**45, device=device)
        if FAULT == "fragments" and self.steps < 12:  # each is a little too large for the hole of the one before
            torch.empty(
                int(torch.cuda.mem_get_info()[1] * (0.03 + 0.002 * self.steps)), dtype=torch.uint8, device=device
            )
        return model(batch["input"] + 0 * passing.sum())

    def loss(self, outputs, batch):
        return nn.functional.cross_entropy(outputs, batch["target"], reduction="none")
