"""`kiln.fit`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from kiln.errors import InputError, print_stderr
from kiln.jobs.notify import notifying
from kiln.launch.rank import is_main_process
from kiln.observe.terminal import Terminal
from kiln.rundir.folder import output_dir_of
from kiln.rundir.records import TrainingRecord
from kiln.settings import Settings
from kiln.settings.applicability import applicable_to
from kiln.settings.resolve import settings_from_keywords
from kiln.signals import Stopped, StopSignal
from kiln.storage.bucket import Bucket
from kiln.sync.session import SyncProcess, finish_upload, require_writable
from kiln.system import environment
from kiln.system.checks.finding import Finding
from kiln.system.environment.platform_disks import runs_folder
from kiln.tasks import Task
from kiln.trainer.setup.session import run_training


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
        webhook = chosen.notify if is_main_process(0) and not chosen.dry_steps else None
        with notifying(webhook, output_dir_of(chosen)), _syncing(chosen):
            return run_training(chosen, [Terminal(sys.stdout, sys.stderr)], task=task)
    except Stopped as stopped:
        raise as_python_exit(stopped) from None


@contextmanager
def _syncing(settings: Settings) -> Iterator[None]:
    if settings.sync and settings.dry_run and is_main_process(0):
        require_writable(Bucket(settings.sync))
    if not settings.sync or settings.dry_run or not is_main_process(0):
        yield
        return
    record = TrainingRecord(output_dir_of(settings))
    with closing(SyncProcess(record, settings.sync)) as sync:
        with StopSignal().listening(), record.folder.claimed():
            record.open()
            sync.catch_up(fresh=record.folder.is_fresh(settings), allow_changes=settings.allow_changes)
        try:
            yield
        finally:
            with StopSignal().listening():
                error = finish_upload(sync, record, settings)
            if error and not record.is_finished():
                print_stderr(Finding("sync", "warning", error.cause, error.fix))
        if error:
            raise error


def as_python_exit(stopped: Stopped) -> BaseException:
    print(stopped, file=sys.stderr)
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return (
        KeyboardInterrupt()
        if is_interactive and stopped.signal_number == signal.SIGINT
        else SystemExit(stopped.exit_status)
    )
