"""This process's rank and role in a job, from the variables of torchrun and the supervisor."""

import os
import time
from dataclasses import replace

from kiln.errors import InputError
from kiln.launch.outcome import is_supervised
from kiln.system.machine import Machine

STARTED_AT = "KILN_STARTED_AT"
RESTART_CAUSE = "KILN_RESTART_CAUSE"
CUDA_GRAPHS_FAILURE = "KILN_CUDA_GRAPHS_FAILURE"
JOB_ID = "KILN_JOB_ID"
COMMAND_ID = "KILN_COMMAND_ID"
"""Marks the processes of a user's command."""
FIRST_GPU = "KILN_FIRST_CARD"
OMP_UNSET = "KILN_OMP_UNSET"
"""Tells the ranks that their OMP_NUM_THREADS is torchrun's default, and not the user's."""


def is_launched() -> bool:
    """Whether torchrun or another launcher started this process."""
    return bool(os.environ.get("LOCAL_RANK"))


def is_main_process(node: int) -> bool:
    """True in one process per job: node 0's command, or rank 0 of the user's own torchrun."""
    return not node and not is_supervised() and (not is_launched() or os.environ.get("RANK", "0") == "0")


def world_size() -> int:
    return _number("WORLD_SIZE", 1) if is_launched() else 1


def local_ranks() -> int:
    return _number("LOCAL_WORLD_SIZE", 1) if is_launched() else 1


def started_at() -> float:
    """When the command began, for its time limit."""
    return float(os.environ.get(STARTED_AT) or time.time())


def restart_cause() -> str | None:
    return os.environ.get(RESTART_CAUSE)


def command_id() -> str:
    """The same across all restarts of one command."""
    return os.environ.get("SLURM_JOB_ID") or os.environ.get(JOB_ID) or str(os.getppid())


def is_restart() -> bool:
    return bool(restart_cause() or _number("TORCHELASTIC_RESTART_COUNT", 0) or _number("SLURM_RESTART_COUNT", 0))


def share_of_machine(machine: Machine, device: str) -> Machine:
    if not is_launched():
        return machine
    count = local_ranks()
    require_gpu_per_rank(machine, device, count)
    return replace(
        machine,
        cpus=machine.cpus / count,
        memory_bytes=machine.memory_bytes // count,
        shm_bytes=machine.shm_bytes // count,
        omp_threads=None if os.environ.get(OMP_UNSET) else machine.omp_threads,
        ranks=world_size(),
        own_card=(_number(FIRST_GPU, 0) + _number("LOCAL_RANK", 0)) % max(1, len(machine.gpus)),
    )


def gpus_for(machine: Machine, device: str) -> int:
    return 0 if device == "cpu" else 1 if ":" in device else len(machine.gpus)


def require_gpu_per_rank(machine: Machine, device: str, ranks: int) -> None:
    if 0 < (gpus := gpus_for(machine, device)) < ranks:
        cause = f"{ranks} ranks need a GPU each, but --device {device} provides {gpus}."
        raise InputError(cause, "lower --nproc-per-node to one rank per GPU, or use --device cpu.")


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
