"""Each built-in task, with a tiny random model and data that is made here."""

import random
import string
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from kiln.data.vision.dataset import ImageSource, LabeledImages
from kiln.settings import Settings
from tests.runtime.inference.runs import text_run
from tests.runtime.training import write_images

KINDS = ["crop", "shift", "text-classification", "decoder-classification", "causal-lm", "lora", "mixed", "pairs"]


@cache
def settings_for(kind, folder):
    """Settings without `out`. The texts vary in length."""
    (folder := folder / kind).mkdir()
    if kind in ("crop", "shift"):
        photos = write_images(folder / "photos", each=8, size=(40, 30))
        return Settings(data=photos, model="small-cnn", image_size=16, augment=kind, batch_size=8, epochs=3)
    if kind == "mixed":
        options = {"mixup": 0.4, "cutmix": 1.0, "label_smoothing": 0.1, "class_weights": "balanced"}
        return replace(settings_for("shift", folder), **options)
    rng = random.Random(0)
    rows = [f"{' '.join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 24)))},{row % 2}" for row in range(60)]
    lines = (
        ["text,label", *rows]
        if kind != "pairs"
        else ["text1,text2,score", *(f"a b,{row}.{at}" for at, row in enumerate(rows))]
    )
    (folder / "t.csv").write_text("\n".join(lines))
    model = text_run(
        folder / "model", "causal-lm" if kind in ("causal-lm", "decoder-classification") else "text-classification"
    )
    objective = {"objective": kind, "max_length": 12} if kind == "causal-lm" else {"lora": kind == "lora"}
    return Settings(data=folder / "t.csv", model=str(model), batch_size=8, epochs=2, **objective)


def source_of(images, transform, device="cpu"):
    """An ImageSource with an empty device store."""
    headers = np.array([(*image.shape[:2], False) for image in images])
    source = ImageSource(LabeledImages(images, np.arange(len(images)), headers), transform, augment_params=2)
    source.open_store(torch.device(device))
    return source
