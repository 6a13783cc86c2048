"""Object detection with torchvision's Faster R-CNN: `DATA=coco-like train --task examples/detection.py`.

DATA has the folders train and val, with train.json and val.json in COCO's format. WEIGHTS=none starts from scratch.
"""

import os
from pathlib import Path

import torch
from torchmetrics.detection import MeanAveragePrecision
from torchvision import datasets
from torchvision.models.detection import faster_rcnn, fasterrcnn_mobilenet_v3_large_320_fpn
from torchvision.transforms import v2

import kiln

DATA, WEIGHTS = Path(os.environ["DATA"]), os.environ.get("WEIGHTS", "DEFAULT")


def coco(split, *augment):
    transforms = v2.Compose([v2.ToImage(), *augment, v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])
    dataset = datasets.CocoDetection(DATA / split, DATA / f"{split}.json", transforms=transforms)
    return datasets.wrap_dataset_for_transforms_v2(dataset, target_keys=("boxes", "labels"))


class Detection(kiln.Task):
    defaults = kiln.Defaults(epochs=10, batch_size=8, lr=2e-4)
    goal = ("max", "map")

    def __init__(self):
        self.train_set, self.val_set = coco("train", v2.RandomHorizontalFlip()), coco("val")

    def collate(self, samples):
        no_objects = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)}
        return {"images": [image for image, _ in samples], "targets": [no_objects | target for _, target in samples]}

    def build_model(self):
        model = fasterrcnn_mobilenet_v3_large_320_fpn(
            weights=None if WEIGHTS == "none" else WEIGHTS, weights_backbone=None
        )
        features, classes = model.roi_heads.box_predictor.cls_score.in_features, max(self.train_set.coco.cats) + 1
        model.roi_heads.box_predictor = faster_rcnn.FastRCNNPredictor(features, classes)  # class 0 is the background
        return model

    def forward(self, model, batch):
        return model(batch["images"], batch["targets"])

    def loss(self, losses, batch):
        return sum(losses.values())

    def loss_weights(self, batch):
        return 1

    def eval_step(self, model, batch):
        return None, model(batch["images"])  # in evaluation mode it gives boxes, and no loss

    def metric_inputs(self, detections, batch):
        return detections, batch["targets"]

    def build_metrics(self):
        return {"map": MeanAveragePrecision()}
