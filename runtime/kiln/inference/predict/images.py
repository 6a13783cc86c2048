"""Classifies image files, with the same preprocessing as validation."""

from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np
import torch

from kiln.data.loading.loader import Loader
from kiln.data.loading.sampler import sequential_batches
from kiln.data.loading.source import Unreadable
from kiln.data.vision.dataset import ImageSource, LabeledImages
from kiln.data.vision.decoding import ALL_BITS
from kiln.data.vision.transforms import ImageTransform
from kiln.inference.loading import load_image_model, normalized
from kiln.inference.predict.results import Classified, classified
from kiln.inference.trained_run import TrainedRun


def classify_images(
    run: TrainedRun, found: Iterable[str | Unreadable], *, device: str, batch_size: int, workers: int
) -> Iterator[Classified | Unreadable]:
    paths = []
    for item in found:
        if isinstance(item, Unreadable):
            yield item
        else:
            paths.append(item)
    model = load_image_model(run).to(device)
    transform = ImageTransform(size=run.description["image_size"], center=run.description["centre_crop"])
    bits = run.description.get("bit_depth", ALL_BITS)
    source = ImageSource(LabeledImages(paths, np.zeros(len(paths), np.int64), bits=bits), transform)
    remaining = iter(paths)
    with closing(Loader(workers=workers, prefetch=2)) as loader:
        for batch in loader.batches(source, sequential_batches(len(paths), batch_size)):
            with torch.inference_mode():
                rows = model(normalized(batch.tensors["pixels"].to(device), run)).softmax(1).tolist()
            yield from batch.unreadable
            for probabilities, weight in zip(rows, batch.weights.tolist(), strict=True):
                path = next(remaining)
                if weight:
                    yield classified(path, run.description["classes"], probabilities)
