"""Builds the task for images: in class folders, in a table, or scikit-learn's digits."""

from dataclasses import replace

from kiln.data.holdout import hold_out
from kiln.data.indexing import IndexedData
from kiln.data.splits import Split, require_trainable
from kiln.data.vision import digits
from kiln.data.vision.dataset import LabeledImages
from kiln.data.vision.decoding import Bits
from kiln.data.vision.device_augment import DeviceAugment
from kiln.data.vision.index import ImageIndex, index_image_data
from kiln.data.vision.mixup import Mixup
from kiln.data.vision.transforms import ImageTransform
from kiln.settings import Settings
from kiln.settings.applicability import applicable_to
from kiln.tasks.models import find_architecture
from kiln.tasks.models.architecture import Architecture
from kiln.tasks.objectives import OBJECTIVES, Classification
from kiln.tasks.objectives.base import for_training
from kiln.tasks.task import Defaults, Task
from kiln.tasks.vision.task import ImageTask

_TINY_IMAGE = 64
"""Up to this size a random crop leaves too little to recognize."""
_LARGE_DATA = 10_000


def digits_task(settings: Settings) -> tuple[Task, Settings]:
    architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
    transform = ImageTransform(size=settings.image_size or 8, augment=settings.augment or "none")
    device_augment = _device_augment(settings, transform)
    whole = digits.load_digits()
    train, val = map(whole.subset, hold_out(whole.labels, 0.2, settings.seed))
    task = ImageTask(
        architecture,
        for_training(Classification, digits.CLASSES, train.labels, settings),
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
    photos = transform.augment == "crop"
    return DeviceAugment(
        # Only the user knows whether a mirror image keeps its label: an arrow's or a letter's does not.
        flip=bool(usual_flip) if settings.flip is None else settings.flip,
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
