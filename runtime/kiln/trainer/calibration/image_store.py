"""Allocates the images on the device, and checks that its crops equal the CPU's."""

import numpy as np
import torch

from kiln.data.loading.loader import read_batch
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.vision.dataset import ImageSource, image_sources
from kiln.data.vision.device_crop import MOST_SHRINKING, WORKSPACE_BYTES
from kiln.data.vision.transforms import longest_crop
from kiln.tasks import Task
from kiln.tasks.models.failures import first_line
from kiln.trainer.device import Device
from kiln.trainer.failures import is_out_of_memory

_MAX_PIXEL_DIFFERENCE = 1
"""They are equal unless torch changes its filter."""


def stored_bytes(source: ImageSource) -> int:
    shapes = source.stored_shapes()
    return 0 if shapes is None else 3 * int(shapes.prod(1).sum())


def image_bytes(task: Task) -> int:
    sources = image_sources(task.train_set, task.val_set)
    if not sources or not all(sizes := list(map(stored_bytes, sources))):
        return 0
    return sum(sizes) + WORKSPACE_BYTES * any(source.view.augment == "crop" for source in sources)


def too_large_to_crop(task: Task) -> str | None:
    for source in image_sources(task.train_set):
        if (shapes := source.stored_shapes()) is not None and longest_crop(shapes) > MOST_SHRINKING * source.view.size:
            return f"some crops are over {MOST_SHRINKING} times the image size, unless you drop --no-downscale"
    return None


def open_stores(task: Task, draws: BatchIndexes, device: Device) -> str | None:
    """Returns None, or why the images must stay on the host."""
    sources = image_sources(task.train_set, task.val_set)
    try:
        for source in sources:
            source.open_store(device.target)
        # The image at the largest offset in the store.
        levels = max_pixel_difference(task.train_set, draws[np.argmax(draws.indexes, keepdims=True)], device)
        failure = f"device and CPU crops differ by {levels} pixel levels" if levels > _MAX_PIXEL_DIFFERENCE else None
    except (RuntimeError, MemoryError) as error:
        failure = "the decoded images do not fit in memory" if is_out_of_memory(error) else first_line(error)
    if failure:
        close_stores(task)
        device.release_cache()
    return failure


def close_stores(task: Task) -> None:
    for source in image_sources(task.train_set, task.val_set):
        if source.store:
            source.store.free()
        source.store = None


def max_pixel_difference(source: ImageSource, draws: BatchIndexes, device: Device) -> int:
    batch = device.upload(read_batch(source, draws))
    pixels = (batch.store.gather(batch.tensors) if batch.store else batch.tensors)["pixels"]
    return int((pixels.cpu().to(torch.int16) - source.load_on_host(draws).tensors["pixels"]).abs().max())
