"""Two steps of a built-in task, and the comparison of logits."""

from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from kiln.checkpoints.store import load_weights
from kiln.data.batch import seed_globals
from kiln.settings import Settings
from kiln.system.machine import Machine
from kiln.tasks import Task
from kiln.tasks.builtin import open_task
from kiln.tasks.models.layers import explaining_model_errors
from kiln.trainer.fit import fit

_MACHINE = Machine(cpus=1, memory_bytes=16 * 2**30, shm_bytes=0)
_MOST_DIFFERENCE = 1e-3


class NotBuilt(Exception):
    """The sweep could not make a tiny model of this architecture."""


class Misread(Exception):
    """The merged model is right, and peft cannot load its own adapter."""


def trained(settings: Settings, folder: Path) -> tuple[Task, nn.Module]:
    """The model is the last checkpoint's, and so has not been through the saving of the result."""
    places = {"out": folder / "run", "cache": folder / "cache"}
    quick = {
        "max_steps": 2,
        "keep_weights": "last",
        "warmup": 0,
        "micro_batch_size": 4,
        "workers": 0,
        "keep_memory": False,
        "keep_checkpoints": 1,
    }
    task, settings = open_task(replace(settings, **places, **quick))
    with explaining_model_errors("it"):
        fit(task, settings, _MACHINE)
    seed_globals(settings.seed)
    model = task.build_model()
    load_weights(model, safetensors.torch.load_file(max(folder.glob("run/checkpoints/step-*/model.safetensors"))))
    return task, model


def require_same(what: str, theirs: Tensor, ours: Tensor) -> None:
    difference = float((theirs.float() - ours).abs().max() / ours.abs().max().clamp(min=torch.finfo().tiny))
    assert difference <= _MOST_DIFFERENCE, f"the logits of {what} differ by {difference:.2g} of the largest"
