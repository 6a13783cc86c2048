"""A sentence embedding model, whose cosines follow similarity scores: `DATA=stsb train --task examples/embeddings.py`.

DATA has train.csv and dev.csv, with no header: two texts, and a score from 0 to 5.
"""

import csv
import os
from pathlib import Path

import torch
from torchmetrics import PearsonCorrCoef, SpearmanCorrCoef
from transformers import AutoModel, AutoTokenizer

import kiln

DATA, MODEL = Path(os.environ["DATA"]), os.environ.get("MODEL", "sentence-transformers/all-MiniLM-L6-v2")


def read(name):
    with (DATA / name).open(encoding="utf-8-sig", newline="") as file:
        return [(first, second, float(score) / 5) for first, second, score in csv.reader(file)]


class Embeddings(kiln.Task):
    defaults = kiln.Defaults(epochs=1, batch_size=32, lr=2e-5, max_grad_norm=1.0)
    goal = ("max", "spearman")

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.train_set, self.val_set = read("train.csv"), read("dev.csv")

    def collate(self, samples):
        firsts, seconds, scores = zip(*samples, strict=True)
        texts = [text for pair in zip(firsts, seconds, strict=True) for text in pair]
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        # Samples × 2 × tokens: each tensor needs one entry per sample, and DDP wants one forward pass.
        batch = {name: tokens[name].unflatten(0, (-1, 2)) for name in ("input_ids", "attention_mask")}
        return batch | {"target": torch.tensor(scores)}

    def build_model(self):
        return AutoModel.from_pretrained(MODEL)

    def forward(self, model, batch):
        mask = batch["attention_mask"].flatten(0, 1)
        tokens = model(input_ids=batch["input_ids"].flatten(0, 1), attention_mask=mask).last_hidden_state
        embeddings = (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return torch.cosine_similarity(embeddings[0::2], embeddings[1::2])

    def loss(self, cosines, batch):
        return (cosines - batch["target"]).square()

    def build_metrics(self):
        return {"spearman": SpearmanCorrCoef(), "pearson": PearsonCorrCoef()}

    def save_model(self, model, folder):
        super().save_model(model, folder)
        self.tokenizer.save_pretrained(folder)
