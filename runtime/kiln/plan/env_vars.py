"""The part of a plan that torch reads from the environment, some of it as it is imported."""

from collections.abc import MutableMapping

from kiln.plan.choice import Plan
from kiln.system.checks.nccl import nccl_variables
from kiln.system.machine.allocator import ALLOCATOR_VARIABLES
from kiln.system.machine.info import Machine


def export_plan(plan: Plan, machine: Machine, environ: MutableMapping[str, str]) -> None:
    for name in ALLOCATOR_VARIABLES:  # torch renamed it, and some versions ignore the new name
        if plan.allocator.value == "default":
            environ.pop(name, None)
        else:
            environ[name] = plan.allocator.value
    if plan.deterministic.value:
        environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    environ.update(nccl_variables(machine, environ))
    environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # its default, of which Triton 3.9 warns if it is not stated
    # Inductor counts the host's cores, not the container's quota.
    environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(32, max(1, int(machine.cpus)))))
