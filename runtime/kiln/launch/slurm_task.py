"""Recognizes Slurm tasks that run alone although their variables count several."""

import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kiln.utils.signals import is_ignored


def runs_alone(variables: Mapping[str, str]) -> bool:
    """A batch script sees the whole job's size. And in `srun -n4 --pty bash`, only one task gets what is typed."""
    if variables.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in variables:
        return True
    # Variables cannot tell the rest, because srun and sbatch pass on those of the step that they are called in.
    with suppress(KeyError, OSError, ValueError):
        task = Path("/proc", str(int(variables["SLURM_TASK_PID"])))
        if any(word.endswith(b"/slurm_script") for word in (task / "cmdline").read_bytes().split(b"\0")[:3]):
            return True
        _, _, group, _, terminal, *_ = (task / "stat").read_bytes().rpartition(b")")[2].split()
        # An interactive shell ignores Ctrl-Z, and gives each command a process group of its own, as `timeout` does too.
        return int(terminal) != 0 and int(group) != os.getpgrp() and is_ignored(signal.SIGTSTP, int(task.name))
    return False
