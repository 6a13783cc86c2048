"""Makes the task for class folders, or for the digits."""

from dataclasses import replace

import numpy as np

from kiln.data import digits
from kiln.data.augment import View
from kiln.data.cache import cache_folder
from kiln.data.discovery import Found
from kiln.data.distortion import Distortion
from kiln.data.picture_index import PictureIndex, index_pictures
from kiln.data.pictures import Labelled
from kiln.data.selection import Part, require_trainable, select
from kiln.data.split import hold_out
from kiln.settings import Settings
from kiln.tasks.images import ImageClassification
from kiln.tasks.models import find_architecture
from kiln.tasks.models.architecture import Architecture
from kiln.tasks.task import Recipe, Task

_TINY_PICTURE = 64
"""Up to this size a random crop leaves too little to recognise."""
_LARGE_DATA = 10_000


def digits_task(settings: Settings) -> tuple[Task, Settings]:
    architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
    view = View(size=settings.image_size or 8, augment=settings.augment or "none")
    distortion = _distortion(settings, view, flip=bool(settings.flip))
    whole = digits.load_digits()
    train, val = map(whole.subset, hold_out(whole.labels, 0.2, settings.seed))
    task = ImageClassification(
        architecture=architecture,
        classes=digits.CLASSES,
        train=train,
        val=val,
        view=view,
        distortion=distortion,
        recipe=Recipe(epochs=8, batch_size=64, lr=5e-3),
    )
    return task, _filled(settings, view, distortion)


def folder_task(settings: Settings, found: Found) -> tuple[Task, Settings]:
    architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
    data = index_pictures(found.train, "--data", cache_folder(settings.cache))
    val = index_pictures(found.val, "--val", cache_folder(settings.cache)) if found.val else None
    remarks = [*found.remarks, *data.remarks, *(val.remarks if val else ())]
    selection = select(data.census, val.census if val else None, seed=settings.seed, any_order=False, remarks=remarks)
    require_trainable(selection, settings.max_skipped)
    size = settings.image_size or architecture.image_size
    view = View(size=size, augment=settings.augment or _usual_augment(size, len(selection.train)))
    distortion = _distortion(settings, view, flip=settings.flip is not False)
    task = ImageClassification(
        architecture=architecture,
        classes=selection.classes,
        train=_labelled(data, selection.train),
        val=_labelled(val or data, selection.val),
        view=view,
        distortion=distortion,
        recipe=_recipe(architecture, size, len(selection.train)),
        downscale=settings.downscale and view.augment == "crop",
    )
    task.selection = selection
    return task, _filled(settings, view, distortion)


def _distortion(settings: Settings, view: View, *, flip: bool) -> Distortion:
    photos = view.augment == "crop"
    return Distortion(
        flip=flip,
        jitter=0.2 * photos if settings.color_jitter is None else settings.color_jitter,
        erase=0.1 * photos if settings.erase is None else settings.erase,
    )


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


def _labelled(index: PictureIndex, part: Part) -> Labelled:
    return Labelled([index.paths[row] for row in part.rows], part.labels.astype(np.int64), index.headers[part.rows])


def _filled(settings: Settings, view: View, distortion: Distortion) -> Settings:
    return replace(
        settings,
        model=settings.model_name,
        image_size=view.size,
        augment=view.augment,
        flip=distortion.flip,
        color_jitter=distortion.jitter,
        erase=distortion.erase,
    )
