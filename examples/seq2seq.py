"""Sequence to sequence with T5: `DATA=summaries train --task examples/seq2seq.py`.

DATA has train.jsonl and dev.jsonl, with a "source" and a "target" on each line.
"""

import json
import os
from pathlib import Path

from torchmetrics.text import CHRFScore
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, get_scheduler

import kiln

DATA, MODEL = Path(os.environ["DATA"]), os.environ.get("MODEL", "google-t5/t5-small")


class Seq2Seq(kiln.Task):
    defaults = kiln.Defaults(epochs=3, batch_size=16, lr=3e-4, max_grad_norm=1.0)
    goal = ("max", "chrf")

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.train_set, self.val_set = (
            [json.loads(line) for line in (DATA / name).read_bytes().splitlines()]
            for name in ("train.jsonl", "dev.jsonl")
        )

    def collate(self, samples):
        sources, targets = ([sample[key] for sample in samples] for key in ("source", "target"))
        options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
        inputs = self.tokenizer(sources, text_target=targets, return_token_type_ids=False, **options)
        inputs["labels"][inputs["labels"] == self.tokenizer.pad_token_id] = -100
        return {"inputs": inputs, "targets": targets}

    def build_model(self):
        return AutoModelForSeq2SeqLM.from_pretrained(MODEL)

    def build_scheduler(self, optimizer, steps):
        return get_scheduler("inverse_sqrt", optimizer, num_warmup_steps=max(1, steps // 10))

    def forward(self, model, batch):
        return model(**batch["inputs"])

    def loss(self, outputs, batch):
        return outputs.loss

    def loss_weights(self, batch):
        return (batch["inputs"]["labels"] != -100).sum(1)

    def eval_step(self, model, batch):
        ids, mask = batch["inputs"]["input_ids"], batch["inputs"]["attention_mask"]
        return self.forward(model, batch).loss, model.generate(ids, attention_mask=mask, max_new_tokens=64)

    def metric_inputs(self, generated, batch):
        return self.tokenizer.batch_decode(generated, skip_special_tokens=True), [[text] for text in batch["targets"]]

    def build_metrics(self):
        return {"chrf": CHRFScore()}

    def save_model(self, model, folder):
        super().save_model(model, folder)
        self.tokenizer.save_pretrained(folder)
