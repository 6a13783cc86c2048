"""Warns about settings that cannot take effect in this run."""

from collections.abc import Iterator

from kiln.observe.events import Warned
from kiln.settings import Settings, flag_of
from kiln.tasks import Task
from kiln.tasks.task import overrides
from kiln.trainer.schedule import TrainSchedule


def idle_settings(task: Task, schedule: TrainSchedule, settings: Settings) -> Iterator[Warned]:
    def given(*names: str) -> list[str]:
        return [flag_of(name) for name in names if getattr(settings, name) != getattr(Settings, name)]

    if task.val_set is None or not len(task.val_set):
        for flag in given("patience", "eval_every", "metric"):
            yield Warned(cause=f"{flag} has no effect without validation.", fix="give the task a val_set.")
    elif (
        settings.patience and not isinstance(settings.eval_every, str) and schedule.validations <= settings.patience + 1
    ):
        count = "once" if schedule.validations == 1 else f"{schedule.validations} times"
        cause = f"--patience {settings.patience} cannot stop this run early, since it validates only {count}."
        yield Warned(cause=cause, fix=f"validate more often, as with --eval-every {max(1, schedule.steps // 10)}.")
    if given("lora_rank") and not settings.lora:
        yield Warned(cause="--lora-rank has no effect without --lora, so all weights are trained.", fix="add --lora.")
    if overrides(task, "build_scheduler"):
        for flag in given("schedule", "warmup", "warmup_steps"):
            yield Warned(cause=f"{flag} has no effect on a task that has its own build_scheduler.", fix="drop it.")
