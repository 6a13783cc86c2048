"""Classifies pictures."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kiln.data.vision.dataset import ImageSource, LabeledImages
from kiln.data.vision.decoding import ALL_BITS, read_image
from kiln.data.vision.device_augment import DeviceAugment
from kiln.data.vision.transforms import ImageTransform
from kiln.errors import InputError
from kiln.tasks.models.architecture import Architecture
from kiln.tasks.task import Defaults, SamplePreview, Task, Tensors

BIT_DEPTH = "the bit depth"
_THUMBNAIL_SIDE = 160
_MARGIN = 256 / 224
"""What a picture's shorter side keeps beyond the image size, for crops."""


class ImageClassification(Task):
    skips_parameters = False
    takes_any_layout = True
    capturable = True

    def __init__(
        self,
        *,
        architecture: Architecture,
        classes: Sequence[str],
        train: LabeledImages,
        val: LabeledImages,
        view: ImageTransform,
        device_augment: DeviceAugment,
        defaults: Defaults,
        downscale: bool = False,
        overview: dict[str, str] | None = None,
    ) -> None:
        self._overview = overview or {}
        self._architecture = architecture
        self._classes = list(classes)
        self._device_augment = device_augment
        # Random crops show things larger than they are, so validation looks a little closer too.
        self._val_view = ImageTransform(size=view.size, centre=architecture.centre if view.augment == "crop" else 1.0)
        self.train_set = ImageSource(
            train, view, device_augment.augment_params, round(view.size * _MARGIN) if downscale else None
        )
        self.val_set = ImageSource(val, self._val_view) if len(val.labels) else None
        self.defaults = defaults

    def build_model(self) -> nn.Module:
        size = self._val_view.size
        model = self._architecture.build(len(self._classes), size)
        try:
            with torch.no_grad():
                model.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, ValueError) as error:
            cause = f"{self._architecture.name} cannot take pictures of {size} pixels: {str(error).splitlines()[0]}"
            raise InputError(cause, f"use --image-size {self._architecture.image_size}, or another model.") from None
        return model.train()

    def prepare(self, batch: Tensors) -> Tensors:
        pixels = batch["pixels"].permute(0, 3, 1, 2)
        scale, offset = _normalisation(self._architecture.mean, self._architecture.std, pixels.device)
        if "augment_params" in batch:
            pixels = self._device_augment.apply(pixels, batch["augment_params"], blank=-offset / scale)
        return batch | {"pixels": pixels.float().mul_(scale).add_(offset)}

    def forward(self, model: nn.Module, batch: Tensors) -> Tensor:
        return model(batch["pixels"])

    def loss(self, outputs: Tensor, batch: Tensors) -> Tensor:
        return nn.functional.cross_entropy(outputs.float(), batch["labels"], reduction="none")

    def metrics(self, outputs: Tensor, batch: Tensors) -> Tensors:
        return {"accuracy": outputs.argmax(1) == batch["labels"]}

    def show_val_samples(self, indexes: list[int]) -> list[SamplePreview]:
        return [_shown(index, self.val_set.labelled.pictures[index], self.val_set.labelled.bits) for index in indexes]

    def describe_data(self) -> dict[str, str]:
        labelled, view, varying = self.train_set.labelled, self.train_set.view, self._device_augment
        steps = [{"crop": "a random crop", "shift": "a random shift", "none": "the central square"}[view.augment]]
        steps += ["flips"] * varying.flip + ["colour jitter"] * bool(varying.jitter) + ["erasing"] * bool(varying.erase)
        rows = {"input": f"3 × {view.size} × {view.size}, from {', '.join(steps)}"}
        if labelled.bits != ALL_BITS:
            rows["16-bit pictures"] = f"their values fit in {labelled.bits} bits, so {2**labelled.bits - 1:,} is white"
        for number, index in enumerate(dict.fromkeys([0, len(labelled.labels) - 1]), 1):
            picture, label = labelled.pictures[index], self._classes[labelled.labels[index]]
            size = "" if labelled.headers is None else " ({1} × {0})".format(*labelled.headers[index])
            rows[f"sample {number}"] = f"{picture if isinstance(picture, str) else f'#{index}'}{size} is {label!r}"
        return self._overview | rows

    def identity(self) -> dict[str, Any]:
        return super().identity() | ({} if (bits := self.train_set.labelled.bits) == ALL_BITS else {BIT_DEPTH: bits})

    def describe(self) -> dict[str, Any]:
        return {
            "task": "image-classification",
            "model": self._architecture.name,
            "classes": self._classes,
            "image_size": self._val_view.size,
            "centre_crop": self._val_view.centre,
            "interpolation": "bilinear",
            "mean": self._architecture.mean,
            "std": self._architecture.std,
        } | ({} if (bits := self.train_set.labelled.bits) == ALL_BITS else {"bit_depth": bits})


def _shown(index: int, picture: str | np.ndarray, bits: int) -> SamplePreview:
    if isinstance(picture, np.ndarray):
        return SamplePreview(f"#{index}", image=picture)
    return SamplePreview("/".join(Path(picture).parts[-2:]), image=read_image(picture, _THUMBNAIL_SIDE, bits))


@cache  # making them again would be a blocking copy in every step
def _normalisation(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    means, spreads = (torch.tensor(values, device=device).view(1, -1, 1, 1) for values in (mean, std))
    return 1 / (255 * spreads), -means / spreads
