"""Semantic segmentation: `DATA=streets CLASSES=21 train --task examples/segmentation.py`.

DATA has train/ and val/, each with images/NAME.jpg and masks/NAME.png. A mask's pixels are class numbers, or 255 for
none. WEIGHTS=none starts from scratch.
"""

import os
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision import tv_tensors
from torchvision.models.segmentation import lraspp_mobilenet_v3_large
from torchvision.transforms import v2

import kiln

DATA, CLASSES, SIZE = Path(os.environ["DATA"]), int(os.environ["CLASSES"]), int(os.environ.get("SIZE", 320))
WEIGHTS, IGNORED = os.environ.get("WEIGHTS", "DEFAULT"), 255
NORMALIZE = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]


class Masks(torch.utils.data.Dataset):
    def __init__(self, folder, *transforms):
        self.images, self.masks = sorted((folder / "images").iterdir()), folder / "masks"
        self.transform = v2.Compose([*transforms, *NORMALIZE])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        mask = tv_tensors.Mask(Image.open(self.masks / f"{self.images[index].stem}.png"))
        image, mask = self.transform(Image.open(self.images[index]).convert("RGB"), mask)
        return image, mask[0].long()


class Segmentation(kiln.Task):
    defaults = kiln.Defaults(epochs=20, batch_size=16, lr=1e-3)
    goal = ("max", "miou")

    def __init__(self):
        self.train_set = Masks(DATA / "train", v2.RandomResizedCrop(SIZE, (0.5, 1)), v2.RandomHorizontalFlip())
        self.val_set = Masks(DATA / "val", v2.Resize((SIZE, SIZE)))

    def build_model(self):
        return lraspp_mobilenet_v3_large(num_classes=CLASSES, weights_backbone=None if WEIGHTS == "none" else WEIGHTS)

    def loss(self, outputs, batch):
        return nn.functional.cross_entropy(outputs["out"], batch["target"], ignore_index=IGNORED)

    def loss_weights(self, batch):
        return (batch["target"] != IGNORED).sum((1, 2))

    def metric_inputs(self, outputs, batch):
        return outputs["out"].argmax(1), batch["target"]

    def build_metrics(self):
        return {"miou": MulticlassJaccardIndex(CLASSES, ignore_index=IGNORED)}
