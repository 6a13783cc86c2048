"""The export target for an image classifier."""

import json

import torch

from kiln.inference.export.target import ExportTarget, Inputs
from kiln.inference.loading import load_image_model, normalized
from kiln.inference.trained_run import TrainedRun

_PREPROCESSING = ("image_size", "centre_crop", "interpolation", "mean", "std", "bit_depth")


def image_target(run: TrainedRun) -> ExportTarget:
    described = run.description
    preprocessing = {key: described[key] for key in _PREPROCESSING if key in described}
    return ExportTarget(
        model=load_image_model(run),
        call=lambda model, inputs: {"logits": model(inputs["pixels"])},
        example=_random_images(run, 2),
        trials=[_random_images(run, 3), _random_images(run, 1)],
        axes={"pixels": {0: "batch"}},
        metadata={
            "labels": json.dumps(described["classes"]),
            "preprocessing": json.dumps(preprocessing | {"channels": "RGB", "layout": "NCHW", "divide_by": 255}),
        },
    )


def _random_images(run: TrainedRun, count: int) -> Inputs:
    size, generator = run.description["image_size"], torch.Generator().manual_seed(count)
    return {"pixels": normalized(torch.randint(256, (count, size, size, 3), generator=generator), run).contiguous()}
