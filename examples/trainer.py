"""A Transformers Trainer script that survives being killed: `train --out runs/vit examples/trainer.py`."""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed

from kiln.integrations.transformers import KilnCallback, last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--save-steps", type=int, default=100)
parser.add_argument("--width", type=int, default=64)
options = parser.parse_args()
out = os.environ.get("KILN_OUT", "runs/vit")

set_seed(0)
pixels, labels = load_digits(return_X_y=True)
images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
samples = [{"pixel_values": image, "labels": int(label)} for image, label in zip(images, labels, strict=True)]
sizes = {"hidden_size": options.width, "intermediate_size": 2 * options.width, "num_attention_heads": 4}
config = ViTConfig(image_size=8, patch_size=4, num_channels=1, num_hidden_layers=2, num_labels=10, **sizes)

trainer = Trainer(
    ViTForImageClassification(config),
    TrainingArguments(
        out,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=256,
        learning_rate=1e-3,
        logging_steps=25,
        eval_strategy="epoch",
        save_steps=options.save_steps,
        save_total_limit=2,
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to="none",
    ),
    train_dataset=samples[:1600],
    eval_dataset=samples[1600:],
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
    callbacks=[KilnCallback()],
)
trainer.train(resume_from_checkpoint=last_checkpoint(out))
trainer.save_model(f"{out}/final")
