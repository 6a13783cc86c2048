"""The task for labeled images."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from kiln.data.vision.dataset import ImageSource, LabeledImages
from kiln.data.vision.decoding import ALL_BITS, Bits, gray_and_color, read_image
from kiln.data.vision.device_augment import DeviceAugment
from kiln.data.vision.mixup import Mixup, mix
from kiln.data.vision.transforms import ImageTransform
from kiln.errors import InputError
from kiln.run_files import WEIGHTS
from kiln.tasks.models import earlier_run
from kiln.tasks.models.architecture import Architecture
from kiln.tasks.objectives import Objective, ObjectiveTask
from kiln.tasks.task import SamplePreview, Tensors

BIT_DEPTH = "the bit depth"
_THUMBNAIL_SIDE = 160
_MARGIN = 256 / 224
"""Downscaling keeps the shorter side at this multiple of the image size, to leave room for crops."""


class ImageTask(ObjectiveTask):
    skips_parameters = False
    takes_any_layout = True
    capturable = True

    def __init__(
        self,
        architecture: Architecture,
        objective: Objective,
        splits: dict[str, LabeledImages],
        *,
        view: ImageTransform,
        device_augment: DeviceAugment | None = None,
        mixup: Mixup | None = None,
        downscale: bool = False,
    ) -> None:
        self.use_objective(objective)
        self.columns: dict[str, str] = {}
        """Those of a table of images."""
        self.keeps_head = False
        self._architecture = architecture
        self._device_augment = device_augment or DeviceAugment()
        # Random crops magnify objects, so validation uses a center crop to match.
        center = architecture.center if view.augment == "crop" else view.center
        self._val_transform = ImageTransform(size=view.size, center=center)
        shortest = round(view.size * _MARGIN) if downscale else None
        self.train_set = ImageSource(
            splits["train"], view, self._device_augment.augment_params, shortest, mixup or Mixup()
        )
        self.val_set, self.test_set = (
            ImageSource(splits[name], self._val_transform) if name in splits and len(splits[name].labels) else None
            for name in ("val", "test")
        )

    def build_model(self) -> nn.Module:
        size = self._val_transform.size
        model = self._architecture.build(len(self.objective.classes), size)
        if self._architecture.run:
            self.keeps_head = earlier_run.load_into(model, self._architecture.run, self.objective.classes)
        self.objective.attach(model, has_new_head=not self.keeps_head)
        try:
            with torch.no_grad():
                model.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, ValueError) as error:
            cause = f"{self._architecture.name} cannot take images of {size} pixels: {str(error).splitlines()[0]}"
            raise InputError(cause, f"use --image-size {self._architecture.image_size}, or another model.") from None
        return model.train()

    def prepare(self, batch: Tensors) -> Tensors:
        pixels = batch["pixels"].permute(0, 3, 1, 2)
        scale, offset = _normalization(self._architecture.mean, self._architecture.std, pixels.device)
        if "augment_params" in batch:
            pixels = self._device_augment.apply(pixels, batch["augment_params"], blank=-offset / scale)
        pixels = pixels.float().mul_(scale).add_(offset)
        if "mix_params" not in batch:
            return batch | {"pixels": pixels}
        return batch | dict(zip(("pixels", "own_share"), mix(pixels, batch["mix_params"]), strict=True))

    def forward(self, model: nn.Module, batch: Tensors) -> Tensor:
        return self.objective.scaled(model(batch["pixels"]))

    def loss(self, outputs: Tensor, batch: Tensors) -> Tensor:
        own = super().loss(outputs, batch)
        if "own_share" not in batch:
            return own
        return torch.lerp(super().loss(outputs, {"labels": batch["labels"].roll(1, 0)}), own, batch["own_share"])

    def save_model(self, model: nn.Module, folder: Path) -> None:
        self.objective.finish(model)
        super().save_model(model, folder)

    def try_saving(self, model: nn.Module, folder: Path) -> None:
        """Only tensors are written."""

    def load_model(self, folder: Path) -> nn.Module:
        model = self._architecture.build(len(self.objective.classes), self._val_transform.size)
        state = model.state_dict()  # it carries the layers' versions, which MNASNet needs
        state.clear()
        state.update(safetensors.torch.load_file(folder / WEIGHTS))
        model.load_state_dict(state)
        return model

    def result_files(self) -> list[str]:
        return ["model.safetensors"]

    def show_val_samples(self, indexes: list[int]) -> list[SamplePreview]:
        return [_preview(index, self.val_set.data.images[index], self.val_set.data.bits) for index in indexes]

    def describe_data(self) -> dict[str, str]:
        data, view, augment = self.train_set.data, self.train_set.view, self._device_augment
        steps = [{"crop": "a random crop", "shift": "a random shift", "none": "a center crop"}[view.augment]]
        steps += (
            ["flips"] * augment.flip
            + ["color jitter"] * bool(augment.jitter)
            + ["random erasing"] * bool(augment.erase)
            + ["mixup"] * bool(self.train_set.mixup.mixup_alpha)
            + ["CutMix"] * bool(self.train_set.mixup.cutmix_alpha)
        )
        rows = {"input": f"3 × {view.size} × {view.size}, from {', '.join(steps)}"}
        for kind, bits in zip(("16-bit images", "16-bit color"), gray_and_color(data.bits), strict=True):
            if bits != ALL_BITS:
                rows[kind] = f"their values fit in {bits} bits, so {2**bits - 1:,} is white"
        for number, index in enumerate(dict.fromkeys([0, len(data.labels) - 1]), 1):
            image, label = data.images[index], self.objective.show(data.labels[index])
            size = "" if data.headers is None else " ({1} × {0})".format(*data.headers[index])
            rows[f"sample {number}"] = f"{image if isinstance(image, str) else f'#{index}'}{size} is {label}"
        if self._architecture.run:
            rows["head"] = "the earlier run's, which has these labels" if self.keeps_head else "new, for these labels"
        return dict(self.overview) | rows

    def identity(self) -> dict[str, Any]:
        return super().identity() | ({} if (bits := self.train_set.data.bits) == ALL_BITS else {BIT_DEPTH: bits})

    def describe(self) -> dict[str, Any]:
        return {
            "task": f"image-{self.objective.name}",
            "model": self._architecture.name,
            "classes": self.objective.classes,
            **self.columns,
            **self.objective.describe(),
            "image_size": self._val_transform.size,
            "centre_crop": self._val_transform.center,
            "interpolation": "bilinear",
            "mean": self._architecture.mean,
            "std": self._architecture.std,
        } | ({} if (bits := self.train_set.data.bits) == ALL_BITS else {"bit_depth": bits})


def _preview(index: int, image: str | np.ndarray, bits: Bits) -> SamplePreview:
    if isinstance(image, np.ndarray):
        return SamplePreview(f"#{index}", image=image)
    return SamplePreview("/".join(Path(image).parts[-2:]), image=read_image(image, _THUMBNAIL_SIDE, bits))


@cache  # recreating them would be a blocking host-to-device copy in every step
def _normalization(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    means, stds = (torch.tensor(values, device=device).view(1, -1, 1, 1) for values in (mean, std))
    return 1 / (255 * stds), -means / stds
