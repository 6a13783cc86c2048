"""A task that uses the general interface: its own collate, a mean over tokens, torchmetrics and a scheduler."""

import numpy as np
import torch
import torchmetrics
from sklearn.metrics import f1_score
from torch import nn

import kiln


def sequences(count):
    """Of any length; some have no label at all."""
    rng = np.random.default_rng(count)
    rows = [rng.integers(1, 20, rng.integers(1, 12)).tolist() for _ in range(count)]
    return [
        {"name": f"#{at}", "tokens": row, "tags": [token % 3 if at % 7 else -100 for token in row]}
        for at, row in enumerate(rows)
    ]


class Tagger(kiln.Task):
    defaults = kiln.Defaults(epochs=2, batch_size=10, lr=0.5)
    goal = ("max", "f1")

    def __init__(self):
        # None divides into batches, or among three ranks.
        self.train_set, self.val_set, self.test_set = sequences(43), sequences(22), sequences(2)

    def collate(self, samples):
        tokens, tags = ([torch.tensor(sample[key]) for sample in samples] for key in ("tokens", "tags"))
        padded = nn.utils.rnn.pad_sequence(tokens, batch_first=True)
        tags = nn.utils.rnn.pad_sequence(tags, batch_first=True, padding_value=-100)
        return {"inputs": {"tokens": padded}, "tags": tags, "names": [sample["name"] for sample in samples]}

    def build_model(self):
        return nn.Sequential(nn.Embedding(20, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))

    def build_optimizer(self, model, *, lr, weight_decay, fused):
        return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)

    def build_scheduler(self, optimizer, steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, self.defaults.lr, total_steps=steps)

    def forward(self, model, batch):
        assert len(batch["names"]) == len(batch["tags"])
        return model(batch["inputs"]["tokens"])

    def loss(self, outputs, batch):
        return nn.functional.cross_entropy(outputs.transpose(1, 2), batch["tags"])

    def loss_weights(self, batch):
        return (batch["tags"] != -100).sum(1)

    def metric_inputs(self, outputs, batch):
        return outputs[batch["tags"] != -100].softmax(1), batch["tags"][batch["tags"] != -100]

    def build_metrics(self):
        return {
            "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
            "auc": torchmetrics.AUROC("multiclass", num_classes=3),  # its state is lists
            "recalls": torchmetrics.ClasswiseWrapper(torchmetrics.Recall("multiclass", num_classes=3, average=None)),
            "by_function": lambda scores, tags: {
                "sklearn_f1": f1_score(tags, scores.argmax(1), average="macro"),
                "tokens": len(tags),
            },
        }
