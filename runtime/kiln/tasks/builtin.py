"""Builds the task that the settings describe."""

from dataclasses import replace

from kiln.data.indexing import begin_indexing, layout_of, text_layout
from kiln.data.spec import DataSpec
from kiln.data.staging import data_of
from kiln.settings import Settings
from kiln.settings.applicability import applicable_to
from kiln.settings.objectives import LANGUAGE_MODELING
from kiln.system.machine.info import Machine
from kiln.tasks.causal_lm.build import language_model_task
from kiln.tasks.custom import load_task
from kiln.tasks.models.hub import is_chat_model
from kiln.tasks.task import Task
from kiln.tasks.text.build import text_task
from kiln.tasks.vision.build import digits_task, image_task


def open_task(
    settings: Settings, spec: DataSpec | None = None, machine: Machine | None = None
) -> tuple[Task, Settings]:
    """The task, and the settings with its defaults filled in. `spec` is that of a run that is resumed."""
    if settings.task:
        return load_task(settings.task), settings
    if not settings.data:
        return digits_task(applicable_to("images", settings))
    data = begin_indexing(data_of(settings, spec), settings, spec, is_chat_model)
    if data.found.kind != "text":
        task, settings = image_task(applicable_to(data.found.kind, settings), data)
    elif data.objective in LANGUAGE_MODELING:
        settings = applicable_to("text", replace(settings, objective=data.objective))
        data.open_tables(text_layout(data.found, settings, data.spec))
        task, settings = language_model_task(settings, data, machine)
    else:
        settings = applicable_to("text", settings)
        data.open_tables(layout_of(settings))
        task, settings = text_task(settings, data)
    assert task.selection
    task.selection = replace(task.selection, spec=data.inferred(settings))
    return task, settings
