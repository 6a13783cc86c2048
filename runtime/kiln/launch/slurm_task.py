"""Recognizes Slurm tasks that run alone although their variables count several."""

import os
import signal
from collections.abc import Mapping
from contextlib import suppress

import psutil

from kiln.signals import is_ignored


def runs_alone(variables: Mapping[str, str]) -> bool:
    """A batch script sees the whole job's size. And in `srun -n4 --pty bash`, only one task gets what is typed."""
    if variables.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in variables:
        return True
    # Variables cannot tell the rest, because srun and sbatch pass on those of the step that they are called in.
    with suppress(KeyError, OSError, ValueError, psutil.Error):
        task = psutil.Process(int(variables["SLURM_TASK_PID"]))
        if any(word.endswith("/slurm_script") for word in task.cmdline()[:3]):
            return True
        # An interactive shell ignores Ctrl-Z, and gives each command a process group of its own, as `timeout` does too.
        return bool(task.terminal()) and os.getpgid(task.pid) != os.getpgrp() and is_ignored(signal.SIGTSTP, task.pid)
    return False
