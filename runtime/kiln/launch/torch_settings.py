"""Exports the process-wide part of a plan as environment variables for a user's script."""

import os
from pathlib import Path

from kiln.plan import Plan
from kiln.settings import Settings
from kiln.system.machine.host import omp_threads

_SITE = Path(__file__).with_name("site")


def export_torch_settings(plan: Plan, settings: Settings, *, cpus: float) -> None:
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
