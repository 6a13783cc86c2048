"""A few validation and test batches before training, so that a mistake in a task's evaluation costs seconds."""

import warnings
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import nn

from kiln.data.loading.loader import Loader
from kiln.observe.events import Warned
from kiln.observe.stream import Stream
from kiln.plan import MicroBatchConfig, Plan
from kiln.settings import Settings
from kiln.tasks import Task
from kiln.tasks.models.failures import first_line
from kiln.trainer.calibration.preserve_state import preserve_state
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation.goal import goal_of
from kiln.trainer.evaluation.loop import Evaluation, evaluate
from kiln.trainer.failures import is_from_cuda

_SAMPLES_AT_ONCE = 8


def wants_check(task: Task) -> bool:
    return bool(task.sanity_val_steps) and (task.val_set is not None or task.test_set is not None)


def check_before_planning(
    task: Task, model: nn.Module, plan: Plan, settings: Settings, batch_size: int, stream: Stream
) -> None:
    """The plan's trials may take minutes."""
    device, load = Device(plan), MicroBatchConfig(settings.micro_batch_size or _SAMPLES_AT_ONCE)
    variant = replace(plan.variant, channels_last=False, compile=False, cuda_graphs=False)
    with preserve_state(model, device):
        check_evaluation(Engine(task, model, device, variant, lr=1, load=load), settings, batch_size, stream)
    device.release_cache()


def check_evaluation(engine: Engine, settings: Settings, batch_size: int, stream: Stream) -> None:
    task = engine.task
    if task.val_set is not None and len(task.val_set):
        goal_of(task, settings.metric, _first_batches(engine, task.val_set, batch_size))
    try:
        if task.test_set is not None and len(task.test_set):
            _first_batches(engine, task.test_set, batch_size)
    except Exception as error:  # it often has no labels, and training does not need it
        if is_from_cuda(error):
            raise
        task.test_set = None
        engine.model.train()
        stream.emit(not_scored(error))


def not_scored(error: Exception) -> Warned:
    cause = f"the test set cannot be scored, and is left out: {getattr(error, 'cause', None) or first_line(error)}"
    return Warned(cause=cause, fix="give it labels like those of the validation set; kiln eval scores it later.")


def _first_batches(engine: Engine, dataset: Any, batch_size: int) -> Evaluation:
    try:
        with closing(Loader(workers=0, prefetch=0)) as loader, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # metrics warn about so few samples
            return evaluate(engine, dataset, loader, batch_size=batch_size, batches=slice(engine.task.sanity_val_steps))
    except Exception as error:
        note = "This is from a short evaluation before training. `sanity_val_steps = 0` on the task skips it."
        getattr(error, "add_note", lambda note: None)(note)
        raise
