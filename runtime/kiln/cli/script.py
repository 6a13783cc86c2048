"""`train SCRIPT.py ARGS…`: the start check, the process-wide settings, and then the script."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from kiln.cli.exits import leave
from kiln.cli.ranks import processes_for
from kiln.data.tables import SUFFIXES
from kiln.errors import InputError
from kiln.jobs.detach import detach
from kiln.jobs.shutdown_watchdog import has_terminal, start_watchdog
from kiln.launch.platforms import read_cluster
from kiln.launch.supervisor import Job, supervise
from kiln.launch.torch_settings import export_torch_settings
from kiln.plan import Measurements, Workload, make_plan
from kiln.plan.env_vars import export_plan
from kiln.settings import resolve_settings
from kiln.settings.declaration import variable_of
from kiln.settings.spellings import usual_flag
from kiln.system.checks import require_usable_machine
from kiln.system.checks.start import warn_about_shared_memory
from kiln.system.environment.platform_disks import runs_folder
from kiln.trainer.setup.allocator_trial import with_allocator_tried
from kiln.trainer.setup.session import torch_release

_PROCESS_WIDE = {"device", "tf32", "cudnn_autotune", "allocator", "threads", "deterministic"}
_PROCESS_WIDE |= {"shutdown_when", "shutdown_command", "stall_timeout"}
_WITH_TORCHRUN = {"processes", "peer_timeout", "join_timeout"}
_FIRST_WITH_EXPANDABLE_SEGMENTS = (2, 1)


def run_script(command: list[str], flags: dict[str, str], *, torchrun: bool, in_background: bool = False) -> NoReturn:
    script = Path(command[0])
    if script.is_dir():
        raise InputError(f"{script} is a folder, not a script.", f"to train on it, use: train --data {script}")
    if not script.is_file():
        fix = "check the path; in a container, mount its folder."
        if not script.suffix:
            fix += " If this was meant as a flag's value: flags such as --lora and --fsdp take none."
        raise InputError(f"there is no script {script}.", fix)
    if script.suffix.lower() in SUFFIXES:
        raise InputError(f"{script} is data, not a script.", f"to train on it, use: train --data {script}")
    if script.suffix.lower() == ".ipynb":
        raise InputError(
            f"{script} is a notebook, not a script.", f"convert it: jupyter nbconvert --to script {script}"
        )
    if unused := [
        usual_flag(name) for name in flags if name not in _PROCESS_WIDE | (_WITH_TORCHRUN if torchrun else set())
    ]:
        raise InputError(f"{unused[0]} has no effect on a script.", f"put the script's own flags after {script}.")
    settings = resolve_settings(flags, os.environ)
    if "stall_timeout" in flags and settings.shutdown_when != "ended":
        raise InputError("--stall-timeout alone has no effect.", "add --shutdown-when ended, or drop it.")
    if not settings.allocator and (torch_release() or (0, 0)) < _FIRST_WITH_EXPANDABLE_SEGMENTS:
        settings = replace(settings, allocator="default")
    machine = with_allocator_tried(require_usable_machine(device=settings.device, out=None), settings)
    warn_about_shared_memory(machine)
    plan = make_plan(machine, settings, Measurements(workload=Workload(convolutional=True)))
    cluster = read_cluster(os.environ) if torchrun else None
    processes = processes_for(cluster, machine, settings) if cluster else 1
    export_plan(plan, machine, os.environ)
    export_torch_settings(plan, settings, cpus=machine.cpus / processes)
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif settings.device.startswith("cuda:"):
        os.environ["CUDA_VISIBLE_DEVICES"] = machine.gpus[machine.index_of(settings.device)].uuid
    is_attended = has_terminal()
    # Only its author knows how long a script may be silent.
    is_watched = "stall_timeout" in flags or bool(os.environ.get(variable_of("stall_timeout")))
    is_watched &= not (cluster and cluster.node)  # ranks on other nodes seldom print, and exit with node 0
    if in_background or is_watched:
        os.environ["PYTHONUNBUFFERED"] = "1"
    if in_background:
        detach(
            runs_folder() / f"{script.stem}.log",
            sign=None,
            words="`kiln runs` does not list scripts; stop it with `kill`",
        )
    start_watchdog(settings, None, is_attended=is_attended, watches=is_watched)
    # A `train` that the script starts must not power the machine off.
    os.environ.pop(variable_of("shutdown_when"), None)
    if cluster:
        leave(supervise(Job(cluster=cluster, processes=processes, environ=os.environ, script=command), settings))
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, "--", *command])
