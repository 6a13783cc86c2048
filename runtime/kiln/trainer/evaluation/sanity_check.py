"""A few validation batches before training, so that a mistake in a task's evaluation costs seconds."""

import warnings
from contextlib import closing
from dataclasses import replace

from torch import nn

from kiln.data.loading.loader import Loader
from kiln.plan import MicroBatchConfig, Plan
from kiln.settings import Settings
from kiln.tasks import Task
from kiln.trainer.calibration.preserve_state import preserve_state
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation.goal import goal_of
from kiln.trainer.evaluation.loop import evaluate

_SAMPLES_AT_ONCE = 8


def wants_check(task: Task) -> bool:
    return bool(task.sanity_val_steps) and task.val_set is not None and len(task.val_set) > 0


def check_before_planning(task: Task, model: nn.Module, plan: Plan, settings: Settings, batch_size: int) -> None:
    """The plan's trials may take minutes."""
    device, load = Device(plan), MicroBatchConfig(settings.micro_batch_size or _SAMPLES_AT_ONCE)
    variant = replace(plan.variant, channels_last=False, compile=False, cuda_graphs=False)
    with preserve_state(model, device):
        check_evaluation(Engine(task, model, device, variant, lr=1, load=load), settings, batch_size)
    device.release_cache()


def check_evaluation(engine: Engine, settings: Settings, batch_size: int) -> None:
    task, batches = engine.task, slice(engine.task.sanity_val_steps)
    try:
        with closing(Loader(workers=0, prefetch=0)) as loader, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # metrics warn about so few samples
            evaluation = evaluate(engine, task.val_set, loader, batch_size=batch_size, batches=batches)
    except Exception as error:
        note = "This is from a short validation before training. `sanity_val_steps = 0` on the task skips it."
        getattr(error, "add_note", lambda note: None)(note)
        raise
    goal_of(task, settings.metric, evaluation)
