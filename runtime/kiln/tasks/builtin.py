"""Makes the task that the settings describe."""

from kiln.data.staging import data_of
from kiln.settings import Settings
from kiln.settings.fitting import fitted_to
from kiln.tasks.own import load_task
from kiln.tasks.picture_data import digits_task, folder_task
from kiln.tasks.task import Task
from kiln.tasks.text_data import text_task


def open_task(settings: Settings) -> tuple[Task, Settings]:
    """The task, and the settings with what was left to it filled in."""
    if settings.task:
        return load_task(settings.task), settings
    if not settings.data:
        return digits_task(fitted_to("images", settings))
    found = data_of(settings)
    return (folder_task if found.kind == "images" else text_task)(fitted_to(found.kind, settings), found)
