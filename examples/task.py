"""A custom task: `train --task examples/task.py`, or `kiln.fit(Digits())` in a notebook."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import kiln


class Digits(kiln.Task):
    defaults = kiln.Defaults(epochs=10, batch_size=64, lr=5e-3)

    def __init__(self) -> None:
        pixels, labels = load_digits(return_X_y=True)
        whole = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
        self.train_set, self.val_set = random_split(whole, [0.8, 0.2], torch.Generator().manual_seed(0))

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))

    def loss(self, outputs: torch.Tensor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(outputs, batch["target"], reduction="none")

    def metrics(self, outputs: torch.Tensor, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"accuracy": outputs.argmax(1) == batch["target"]}
