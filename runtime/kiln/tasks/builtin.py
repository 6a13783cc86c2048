"""Makes the task that the settings describe."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from kiln.data import digits
from kiln.data.augment import View
from kiln.data.folders import list_classes
from kiln.data.pictures import Labelled
from kiln.data.split import hold_out
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.images import ImageClassification
from kiln.tasks.models import find_architecture
from kiln.tasks.models.architecture import Architecture
from kiln.tasks.task import Recipe, Task

_TINY_PICTURE = 64
"""Up to this size a random crop leaves too little to recognise."""
_LARGE_DATA = 10_000


def open_task(settings: Settings) -> tuple[Task, Settings]:
    """The task, and the settings with what was left to it filled in."""
    return _folder_task(settings, settings.data) if settings.data else _digits_task(settings)


def _digits_task(settings: Settings) -> tuple[Task, Settings]:
    architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
    view = View(size=settings.image_size or 8, augment=settings.augment or "none", flip=bool(settings.flip))
    train, val = _split(digits.load_digits(), 0.2, settings.seed)
    recipe = Recipe(epochs=8, batch_size=64, lr=5e-3)
    task = ImageClassification(
        architecture=architecture, classes=digits.CLASSES, train=train, val=val, view=view, recipe=recipe
    )
    return task, _filled(settings, view)


def _folder_task(settings: Settings, folder: Path) -> tuple[Task, Settings]:
    found = list_classes(folder, "--data")
    classes = list(found)
    if len(classes) < 2:
        cause = f"--data {folder} has one class, {classes[0]!r}, and a classifier needs two."
        raise InputError(cause, "give the folder that directly holds the class folders.")
    if settings.val:
        train, val = _labelled(found, classes), _validation_set(settings.val, classes)
    else:
        train, val = _split(_labelled(found, classes), 0.1, settings.seed)
    architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
    size = settings.image_size or architecture.image_size
    augment = settings.augment or _usual_augment(size, len(train.labels))
    view = View(size=size, augment=augment, flip=settings.flip is not False)
    recipe = _recipe(architecture, size, len(train.labels))
    task = ImageClassification(
        architecture=architecture, classes=classes, train=train, val=val, view=view, recipe=recipe
    )
    return task, _filled(settings, view)


def _usual_augment(size: int, samples: int) -> str:
    if size > _TINY_PICTURE:
        return "crop"
    # With many tiny pictures, a few epochs end before shifts pay.
    return "shift" if samples < _LARGE_DATA else "none"


def _recipe(architecture: Architecture, size: int, samples: int) -> Recipe:
    """Small data needs the steps that small batches give; tiny pictures need large batches to fill the hardware."""
    if samples < _LARGE_DATA:
        return Recipe(batch_size=32, lr=architecture.lr)
    if size <= _TINY_PICTURE:
        return Recipe(batch_size=128, lr=3 * architecture.lr)
    return Recipe(batch_size=64, lr=architecture.lr)


def _validation_set(folder: Path, classes: list[str]) -> Labelled:
    found = list_classes(folder, "--val")
    if unknown := [name for name in found if name not in classes]:
        cause = f"--val {folder} has classes that --data lacks: {', '.join(unknown[:5])}."
        raise InputError(cause, "name the class folders alike in both.")
    return _labelled(found, classes)


def _labelled(found: dict[str, list[str]], classes: list[str]) -> Labelled:
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.repeat([numbers[name] for name in found], [len(paths) for paths in found.values()])
    return Labelled([path for paths in found.values() for path in paths], labels.astype(np.int64))


def _split(whole: Labelled, share: float, seed: int) -> tuple[Labelled, Labelled]:
    train, val = hold_out(whole.labels, share, seed)
    return whole.subset(train), whole.subset(val)


def _filled(settings: Settings, view: View) -> Settings:
    return replace(settings, model=settings.model_name, image_size=view.size, augment=view.augment, flip=view.flip)
