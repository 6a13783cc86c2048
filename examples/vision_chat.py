"""LoRA on a vision-language chat model: `DATA=charts train --task examples/vision_chat.py`.

DATA has train.jsonl and dev.jsonl, with an "image" (a path within DATA), a "question" and an "answer" on each line.
Load the result with `peft.PeftModel.from_pretrained(base_model, RUN)`.
"""

import json
import os
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

import kiln

DATA, MODEL = Path(os.environ["DATA"]), os.environ.get("MODEL", "HuggingFaceTB/SmolVLM-256M-Instruct")


class Questions:
    def __init__(self, path, processor):
        self.rows, self.processor = [json.loads(line) for line in path.read_bytes().splitlines()], processor

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        image = ImageOps.exif_transpose(Image.open(DATA / row["image"])).convert("RGB")
        user = {
            "role": "user",
            "content": [{"type": "image", "image": image}, {"type": "text", "text": row["question"]}],
        }
        assistant = {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        prompt = self.processor.apply_chat_template([user], add_generation_prompt=True, **options)["input_ids"]
        sample = self.processor.apply_chat_template([user, assistant], **options)
        labels = sample["input_ids"].clone()
        if not torch.equal(labels[:, : prompt.shape[1]], prompt):
            raise ValueError(f"the prompt's tokens change when the answer follows, so it cannot be masked: {row}")
        labels[:, : prompt.shape[1]] = -100
        return {**sample, "labels": labels}


def joined(tensors, fill):
    """Concatenates along the first dimension, and pads the others: the tokens, or an image's tiles."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = [tensor.new_full((len(tensor), *shape), fill) for tensor in tensors]
    for target, tensor in zip(padded, tensors, strict=True):
        target[tuple(map(slice, tensor.shape))] = tensor
    return torch.cat(padded)


class VisionChat(kiln.Task):
    defaults = kiln.Defaults(epochs=2, batch_size=8, lr=2e-4, max_grad_norm=1.0)
    rebuilds_frozen = True  # so checkpoints hold only the adapter

    def __init__(self):
        self.processor = AutoProcessor.from_pretrained(MODEL)
        self.train_set, self.val_set = (Questions(DATA / name, self.processor) for name in ("train.jsonl", "dev.jsonl"))

    def identity(self):
        return {"base model": MODEL}

    def collate(self, samples):
        """Lists, because a processor may give an image many rows, and a batch is split by sample."""
        return {name: [sample[name] for sample in samples] for name in samples[0]}

    def prepare(self, batch):
        return {name: joined(tensors, -100 if name == "labels" else 0) for name, tensors in batch.items()}

    def build_model(self):
        attention = r".*(language|text)_model\..*\.[qkvo]_proj"  # the vision encoder stays frozen
        config = LoraConfig(r=16, lora_alpha=32, target_modules=attention)
        return get_peft_model(AutoModelForImageTextToText.from_pretrained(MODEL), config)

    def forward(self, model, batch):
        return model(**batch, use_cache=False)

    def loss(self, outputs, batch):
        return outputs.loss

    def loss_weights(self, batch):
        return torch.stack([(labels != -100).sum() for labels in batch["labels"]])

    def save_model(self, model, folder):
        model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def load_model(self, folder):
        return PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(MODEL), folder)

    def outputs_to_compare(self, model, batch):
        batch = self.prepare(batch)
        return self.forward(model, batch).logits[:, :-1][batch["labels"][:, 1:] != -100]
