"""Builds a task's model as the settings ask."""

from torch import nn

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.optimizers import OPTIMIZERS
from kiln.tasks import Task
from kiln.tasks.freeze import freeze
from kiln.tasks.task import overrides
from kiln.utils.phases import phase


def model_for(task: Task, settings: Settings) -> nn.Module:
    if settings.optimizer != Settings.optimizer and overrides(task, "build_optimizer"):
        raise InputError("--optimizer has no effect on a task that has its own build_optimizer.", "drop it.")
    if settings.fsdp and not OPTIMIZERS[settings.optimizer].takes_sharded_weights:
        raise InputError(
            f"--optimizer {settings.optimizer} does not take sharded weights.", "drop --fsdp, or use another optimizer."
        )
    if settings.freeze and settings.lora:
        raise InputError("--freeze does not go with --lora, which freezes the base model itself.", "drop one of them.")
    with phase("loading the model"):
        model = task.build_model()
    if settings.freeze:
        freeze(model, settings.freeze)
    return model
