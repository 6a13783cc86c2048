"""A picture classifier, ready for export."""

import json

import torch

from kiln.inference.export.target import Inputs, Subject
from kiln.inference.loading import load_picture_model, normalised
from kiln.inference.trained_run import FinishedRun

_PREPROCESSING = ("image_size", "centre_crop", "interpolation", "mean", "std", "bit_depth")


def picture_subject(run: FinishedRun) -> Subject:
    described = run.description
    preprocessing = {key: described[key] for key in _PREPROCESSING if key in described}
    return Subject(
        model=load_picture_model(run),
        call=lambda model, inputs: {"logits": model(inputs["pixels"])},
        example=_pictures(run, 2),
        trials=[_pictures(run, 3), _pictures(run, 1)],
        axes={"pixels": {0: "batch"}},
        metadata={
            "labels": json.dumps(described["classes"]),
            "preprocessing": json.dumps(preprocessing | {"channels": "RGB", "layout": "NCHW", "divide_by": 255}),
        },
    )


def _pictures(run: FinishedRun, count: int) -> Inputs:
    size, generator = run.description["image_size"], torch.Generator().manual_seed(count)
    return {"pixels": normalised(torch.randint(256, (count, size, size, 3), generator=generator), run).contiguous()}
