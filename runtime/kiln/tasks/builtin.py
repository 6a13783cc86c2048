"""Builds the task that the settings describe."""

from typing import Any

from kiln.data.staging import data_of
from kiln.settings import Settings
from kiln.settings.applicability import applicable_to
from kiln.tasks.custom import load_task
from kiln.tasks.task import Task
from kiln.tasks.text.build import text_task
from kiln.tasks.vision.build import digits_task, image_task


def open_task(settings: Settings, resumed: dict[str, Any] | None = None) -> tuple[Task, Settings]:
    """The task, and the settings with its defaults filled in. `resumed` is the identity of a resumed run."""
    if settings.task:
        return load_task(settings.task), settings
    if not settings.data:
        return digits_task(applicable_to("images", settings))
    found = data_of(settings, resumed)
    settings = applicable_to(found.kind, settings)
    return (text_task if found.kind == "text" else image_task)(settings, found, resumed)
