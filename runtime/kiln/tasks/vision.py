"""The task for labeled images: in class folders, in a table, or scikit-learn's digits."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from kiln.data.indexing import IndexedData
from kiln.data.splits import Split, hold_out, require_trainable
from kiln.data.vision.augment import DeviceAugment, ImageTransform, Mixup, mix
from kiln.data.vision.dataset import CLASSES, ImageSource, LabeledImages, load_digits
from kiln.data.vision.decoding import ALL_BITS, Bits, gray_and_color, read_image
from kiln.data.vision.index import ImageIndex, index_image_data
from kiln.errors import InputError
from kiln.run_files import WEIGHTS
from kiln.settings import Settings
from kiln.settings.resolve import applicable_to
from kiln.tasks.models import find_architecture
from kiln.tasks.models.vision import Architecture, load_into
from kiln.tasks.objectives import OBJECTIVES, Classification, Objective, ObjectiveTask, for_training
from kiln.tasks.task import Defaults, SamplePreview, Task, Tensors

BIT_DEPTH = "the bit depth"
_THUMBNAIL_SIDE = 160
_MARGIN = 256 / 224
"""Downscaling keeps the shorter side at this multiple of the image size, to leave room for crops."""

_TINY_IMAGE = 64
"""Up to this size a random crop leaves too little to recognize."""
_LARGE_DATA = 10_000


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
            self.keeps_head = load_into(model, self._architecture.run, self.objective.classes)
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
        optional = {
            "flips": augment.flip,
            "color jitter": augment.jitter,
            "random erasing": augment.erase,
            "mixup": self.train_set.mixup.mixup_alpha,
            "CutMix": self.train_set.mixup.cutmix_alpha,
        }
        steps += [name for name, is_on in optional.items() if is_on]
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


def digits_task(settings: Settings) -> tuple[Task, Settings]:
    architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
    transform = ImageTransform(size=settings.image_size or 8, augment=settings.augment or "none")
    device_augment = _device_augment(settings, transform)
    whole = load_digits()
    train, val = map(whole.subset, hold_out(whole.labels, 0.2, settings.seed))
    task = ImageTask(
        architecture,
        for_training(Classification, CLASSES, train.labels, settings),
        {"train": train, "val": val},
        view=transform,
        device_augment=device_augment,
        mixup=Mixup(settings.mixup, settings.cutmix),
    )
    task.defaults = Defaults(epochs=8, batch_size=64, lr=5e-3)
    task.overview = {"training data": "scikit-learn's digits", "validation data": "held out of the training data"}
    return task, _filled(settings, transform, device_augment)


def image_task(settings: Settings, data: IndexedData[ImageIndex]) -> tuple[Task, Settings]:
    architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
    bits = index_image_data(data, settings, bits=data.spec.bit_depth)
    settings = applicable_to(data.found.kind, replace(settings, objective=data.objective))
    require_trainable(splits := data.splits(settings), settings.max_skipped)
    size = settings.image_size or architecture.image_size
    transform = ImageTransform(size=size, augment=settings.augment or _usual_augment(size, len(splits.train)))
    device_augment = _device_augment(settings, transform, data.spec.flip)
    task = ImageTask(
        architecture,
        for_training(OBJECTIVES[splits.objective], splits.classes, splits.train.labels, settings),
        {name: labeled_images(data.index_of(name), part, bits) for name, part in splits.parts().items()},
        view=transform,
        device_augment=device_augment,
        mixup=Mixup(settings.mixup, settings.cutmix),
        downscale=settings.downscale and transform.augment == "crop",
    )
    task.use_data(data, splits, settings)
    task.defaults = _defaults(architecture, size, len(splits.train))
    if table := data.tables.get("train"):
        task.columns = {f"{role}_column": table.describe()[f"{role} column"] for role in ("image", "label")}
    return task, _filled(settings, transform, device_augment)


def _device_augment(settings: Settings, transform: ImageTransform, usual_flip: bool | None = None) -> DeviceAugment:
    jitter, erase = (0.2, 0.1) if transform.augment == "crop" else (0.0, 0.0)
    return DeviceAugment(
        # Only the user knows whether a mirror image keeps its label: an arrow's or a letter's does not.
        flip=bool(usual_flip) if settings.flip is None else settings.flip,
        jitter=jitter if settings.color_jitter is None else settings.color_jitter,
        erase=erase if settings.erase is None else settings.erase,
    )


def _usual_augment(size: int, samples: int) -> str:
    if size > _TINY_IMAGE:
        return "crop"
    # On a large dataset of tiny images, shifts do not help within a few epochs.
    return "shift" if samples < _LARGE_DATA else "none"


def _defaults(architecture: Architecture, size: int, samples: int) -> Defaults:
    """A small dataset needs small batches to get enough steps. Tiny images need large ones to keep a GPU busy."""
    if samples < _LARGE_DATA:
        return Defaults(batch_size=32, lr=architecture.lr)
    if size <= _TINY_IMAGE:
        return Defaults(batch_size=128, lr=3 * architecture.lr)
    return Defaults(batch_size=64, lr=architecture.lr)


def labeled_images(index: ImageIndex, part: Split, bits: Bits) -> LabeledImages:
    return LabeledImages([index.paths[row] for row in part.rows], part.labels, index.headers[part.rows], bits)


def _filled(settings: Settings, transform: ImageTransform, device_augment: DeviceAugment) -> Settings:
    return replace(
        settings,
        model=settings.model_name,
        image_size=transform.size,
        augment=transform.augment,
        flip=device_augment.flip,
        color_jitter=device_augment.jitter,
        erase=device_augment.erase,
    )
