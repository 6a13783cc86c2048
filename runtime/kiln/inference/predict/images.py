"""Predicts for image files, with the same preprocessing as validation."""

from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np
import torch

from kiln.data.loading.loader import Loader
from kiln.data.loading.sampler import sequential_batches
from kiln.data.loading.source import Unreadable
from kiln.data.tables import Row
from kiln.data.vision.dataset import ImageSource, LabeledImages
from kiln.data.vision.decoding import ALL_BITS
from kiln.data.vision.transforms import ImageTransform
from kiln.inference.loading import load_image_model, normalized, objective_of
from kiln.inference.predict.results import Prediction
from kiln.inference.trained_run import TrainedRun


def predict_images(
    run: TrainedRun, found: Iterable[Row | Unreadable], *, device: str, batch_size: int, workers: int
) -> Iterator[Prediction | Unreadable]:
    rows = []
    for item in found:
        if isinstance(item, Unreadable):
            yield item
        else:
            rows.append(item)
    model, objective, paths = load_image_model(run).to(device), objective_of(run), [row.text for row in rows]
    transform = ImageTransform(size=run.description["image_size"], center=run.description["centre_crop"])
    bits = run.description.get("bit_depth", ALL_BITS)
    source = ImageSource(LabeledImages(paths, np.zeros(len(paths), np.int64), bits=bits), transform)
    remaining = iter(rows)
    with closing(Loader(workers=workers, prefetch=2)) as loader:
        for batch in loader.batches(source, sequential_batches(len(paths), batch_size)):
            with torch.inference_mode():
                predicted = objective.predict(model(normalized(batch.tensors["pixels"].to(device), run)))
            yield from batch.unreadable
            for fields, weight in zip(predicted, batch.weights.tolist(), strict=True):
                row = next(remaining)
                if weight:
                    yield Prediction(row, fields)
