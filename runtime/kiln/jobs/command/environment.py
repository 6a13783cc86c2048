"""The environment variables that carry train's settings to a script or a command."""

import os
from dataclasses import replace
from pathlib import Path

from kiln.plan import Measurements, Plan, Workload, make_plan
from kiln.plan.env_vars import export_plan
from kiln.settings import Settings
from kiln.system.checks.start import warn_about_shared_memory
from kiln.system.machine import Machine
from kiln.system.machine.host import omp_threads
from kiln.trainer.setup.allocator_trial import with_allocator_tried
from kiln.trainer.setup.session import torch_release

_FIRST_WITH_EXPANDABLE_SEGMENTS = (2, 1)
_SITE = Path(__file__).parents[2] / "launch/site"


def prepare_environment(machine: Machine, settings: Settings, *, processes: int) -> None:
    if not settings.allocator and (torch_release() or (0, 0)) < _FIRST_WITH_EXPANDABLE_SEGMENTS:
        settings = replace(settings, allocator="default")
    machine = with_allocator_tried(machine, settings)
    warn_about_shared_memory(machine)
    plan = make_plan(machine, settings, Measurements(workload=Workload(convolutional=True)))
    export_plan(plan, machine, os.environ)
    _export_torch_settings(plan, settings, cpus=machine.cpus / processes)
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif settings.device.startswith("cuda:"):
        os.environ["CUDA_VISIBLE_DEVICES"] = machine.gpus[machine.index_of(settings.device)].uuid


def _export_torch_settings(plan: Plan, settings: Settings, *, cpus: float) -> None:
    if settings.threads or not omp_threads():  # torch counts the host's cores, not the container's quota
        os.environ["OMP_NUM_THREADS"] = str(settings.threads or max(1, int(cpus)))
    switches = {
        "tf32": plan.tf32.value,
        "no-tf32": settings.tf32 is False,
        "cudnn-autotune": plan.cudnn_autotune.value,
        "deterministic": plan.deterministic.value,
    }
    if any(switches.values()):
        os.environ["KILN_SWITCHES"] = " ".join(name for name, is_on in switches.items() if is_on)
        paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != str(_SITE)]
        os.environ["PYTHONPATH"] = os.pathsep.join([str(_SITE), *paths])
