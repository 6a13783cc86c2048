"""`kiln.fit`."""

import os
import signal
import sys
from dataclasses import replace
from typing import Any

from kiln.errors import InputError
from kiln.jobs.notify import notifying, webhook_of
from kiln.jobs.sync.session import syncing
from kiln.observe.terminal import Terminal
from kiln.rundir.folder import output_dir_of
from kiln.settings.applicability import applicable_to
from kiln.settings.resolve import settings_from_keywords
from kiln.system import environment
from kiln.system.environment.platform_disks import runs_folder
from kiln.tasks import Task
from kiln.trainer.setup.session import run_training
from kiln.trainer.stop_signals import Stopped


def fit(task: Task, **settings: Any) -> dict[str, Any]:
    """Trains a task as `train --task` does, and returns the run's summary.

    Each setting is a keyword: `batch_size=32`. The run folder is `runs/CLASS` by default, and calling `fit` again
    resumes it. Changes to the task's class are not detected, so pass `fresh=True` to start over. It trains on one
    device, or as one rank under torchrun.
    """
    if not isinstance(task, Task):
        raise InputError(f"fit takes a kiln.Task, not {task!r}.", "pass an instance: kiln.fit(MyTask()).")
    environment.prepare()
    chosen = applicable_to("own", settings_from_keywords(settings, os.environ))
    chosen = replace(chosen, task=None, out=chosen.out or runs_folder(type(task).__name__))
    if chosen.shutdown_when:
        raise InputError(
            "fit cannot power the machine off.", "run the program with: train --shutdown-when ended SCRIPT.py"
        )
    try:
        with notifying(webhook_of(chosen), output_dir_of(chosen)), syncing(chosen):
            return run_training(chosen, [Terminal(sys.stdout, sys.stderr)], task=task)
    except Stopped as stopped:
        raise as_python_exit(stopped) from None


def as_python_exit(stopped: Stopped) -> BaseException:
    print(stopped, file=sys.stderr)
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return (
        KeyboardInterrupt()
        if is_interactive and stopped.signal_number == signal.SIGINT
        else SystemExit(stopped.exit_status)
    )
