"""Builds the image classification task, for class folders or for scikit-learn's digits."""

from dataclasses import replace
from typing import Any

import numpy as np

from kiln.data.cache import cache_folder
from kiln.data.discovery import DataPaths
from kiln.data.holdout import hold_out
from kiln.data.overview import overview_of, some, unused_files
from kiln.data.splits import Split, make_splits, require_trainable
from kiln.data.vision import digits
from kiln.data.vision.bit_depth import bits_in_use, check_bit_depth
from kiln.data.vision.dataset import LabeledImages
from kiln.data.vision.decoding import ALL_BITS
from kiln.data.vision.device_augment import DeviceAugment
from kiln.data.vision.index import ImageIndex, index_images
from kiln.data.vision.transforms import ImageTransform
from kiln.settings import Settings
from kiln.tasks.models import find_architecture
from kiln.tasks.models.architecture import Architecture
from kiln.tasks.task import Defaults, Task
from kiln.tasks.vision.classification import BIT_DEPTH, ImageClassification

_TINY_IMAGE = 64
"""Up to this size a random crop leaves too little to recognize."""
_LARGE_DATA = 10_000


def digits_task(settings: Settings) -> tuple[Task, Settings]:
    architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
    transform = ImageTransform(size=settings.image_size or 8, augment=settings.augment or "none")
    device_augment = _device_augment(settings, transform, flip=bool(settings.flip))
    whole = digits.load_digits()
    train, val = map(whole.subset, hold_out(whole.labels, 0.2, settings.seed))
    task = ImageClassification(
        architecture=architecture,
        classes=digits.CLASSES,
        train=train,
        val=val,
        view=transform,
        device_augment=device_augment,
        defaults=Defaults(epochs=8, batch_size=64, lr=5e-3),
        overview={"training data": "scikit-learn's digits", "validation data": "held out of the training data"},
    )
    return task, _filled(settings, transform, device_augment)


def folder_task(settings: Settings, found: DataPaths, resumed: dict[str, Any] | None = None) -> tuple[Task, Settings]:
    architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
    data = index_images(found.train, "--data", cache_folder(settings.cache))
    val = index_images(found.val, "--val", cache_folder(settings.cache)) if found.val else None
    indexes = [data, val] if val else [data]
    headers = np.concatenate([index.headers for index in indexes])
    bits = resumed.get(BIT_DEPTH, ALL_BITS) if resumed else bits_in_use(headers)  # resuming keeps the input scale
    findings = [*found.findings, *(finding for index in indexes for finding in index.findings)]
    findings += check_bit_depth(headers, bits)
    splits = make_splits(
        data.samples, val.samples if val else None, seed=settings.seed, any_order=False, findings=findings
    )
    require_trainable(splits, settings.max_skipped)
    size = settings.image_size or architecture.image_size
    transform = ImageTransform(size=size, augment=settings.augment or _usual_augment(size, len(splits.train)))
    device_augment = _device_augment(settings, transform, flip=settings.flip is not False)
    unused = unused_files(found, (path for index in indexes for path in index.unused), has_val=bool(val))
    places = [str(place) for place in (found.train, found.val) if place]
    task = ImageClassification(
        architecture=architecture,
        classes=splits.classes,
        train=_labeled_images(data, splits.train, bits),
        val=_labeled_images(val or data, splits.val, bits),
        overview=overview_of(splits, places, {"unused files": some(unused)} if unused else {}),
        view=transform,
        device_augment=device_augment,
        defaults=_defaults(architecture, size, len(splits.train)),
        downscale=settings.downscale and transform.augment == "crop",
    )
    task.selection = splits
    return task, _filled(settings, transform, device_augment)


def _device_augment(settings: Settings, transform: ImageTransform, *, flip: bool) -> DeviceAugment:
    photos = transform.augment == "crop"
    return DeviceAugment(
        flip=flip,
        jitter=0.2 * photos if settings.color_jitter is None else settings.color_jitter,
        erase=0.1 * photos if settings.erase is None else settings.erase,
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


def _labeled_images(index: ImageIndex, part: Split, bits: int) -> LabeledImages:
    return LabeledImages(
        [index.paths[row] for row in part.rows], part.labels.astype(np.int64), index.headers[part.rows], bits
    )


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
