"""Tries a user's model in the channels-last memory format, where `x.view(len(x), -1)` fails."""

from dataclasses import replace

from torch import nn

from kiln.data.loading.loader import read_batch
from kiln.data.loading.sampler import BatchIndexes
from kiln.plan import MicroBatchConfig, Plan
from kiln.tasks import Task
from kiln.tasks.task import source_of
from kiln.trainer.calibration.preserve_state import preserve_state
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from kiln.trainer.failures import needs_plain_layout


def fails_in_channels_last(task: Task, model: nn.Module, draws: BatchIndexes, plan: Plan) -> bool:
    if task.takes_any_layout or not (plan.channels_last.value and plan.channels_last.is_open):
        return False
    device, batch = Device(plan), replace(read_batch(source_of(task, task.train_set), draws[:2]), total_weight=1)
    try:
        with preserve_state(model, device):
            Engine(
                task, model, device, replace(plan.variant, compile=False), lr=1, load=MicroBatchConfig(2)
            ).forward_backward(batch)
    except (RuntimeError, ValueError, MemoryError) as error:  # any other error recurs later, and is handled there
        return needs_plain_layout(error)
    return False
