"""Builds the task that the settings describe."""

from dataclasses import replace
from typing import Any

from kiln.data.indexing import begin_indexing, layout_of, text_layout
from kiln.data.spec import DataSpec
from kiln.data.staging import data_of
from kiln.settings import Settings
from kiln.settings.applicability import applicable_to
from kiln.settings.declaration import LANGUAGE_MODELING
from kiln.system.machine.info import Machine
from kiln.tasks.causal_lm.build import language_model_task
from kiln.tasks.causal_lm.task import SEPARATE
from kiln.tasks.custom import load_task
from kiln.tasks.models.hub import is_chat_model
from kiln.tasks.task import Task
from kiln.tasks.text.build import text_task
from kiln.tasks.vision.build import digits_task, image_task
from kiln.tasks.vision.task import BIT_DEPTH


def open_task(
    settings: Settings, resumed: dict[str, Any] | None = None, machine: Machine | None = None
) -> tuple[Task, Settings]:
    """The task, and the settings with its defaults filled in. `resumed` is the identity of a resumed run."""
    if settings.task:
        return load_task(settings.task), settings
    if not settings.data:
        return digits_task(applicable_to("images", settings))
    found = data_of(settings, resumed)
    data = begin_indexing(found, settings, resumed, is_chat_model)
    if resumed:
        data.spec = DataSpec(bit_depth=resumed.get(BIT_DEPTH, 16), separates_documents=SEPARATE in resumed)
    if found.kind != "text":
        return image_task(applicable_to(found.kind, settings), data)
    if data.objective not in LANGUAGE_MODELING:
        settings = applicable_to(found.kind, settings)
        data.open_tables(layout_of(settings, resumed))
        return text_task(settings, data)
    settings = applicable_to(found.kind, replace(settings, objective=data.objective))
    data.open_tables(text_layout(found, settings, resumed))
    return language_model_task(settings, data, resumed, machine)
