"""Rules for data loading and for dividing the CPUs, and the variables that torch reads them from."""

from collections.abc import MutableMapping

from kiln.plan.inputs import NO_GPU, Choice, Plan, PlanInputs, given, not_applicable
from kiln.plan.memory import data_on_device
from kiln.system.checks.failures import nccl_variables
from kiln.system.machine import ALLOCATOR_VARIABLES, Machine

_MAX_WORKERS = 16
_MAX_THREADS = 32
_MAX_PREFETCH = 4
_PREFETCH_MEMORY_FRACTION = 0.1
_TINY_PARAMETERS = 250_000
_TINY_BATCH_BYTES = 64 * 2**10


def _cpus(inputs: PlanInputs) -> str:
    count = inputs.machine.cpus
    return f"the {count:.3g} usable CPUs" if count != 1 else "the one usable CPU"


def threads(inputs: PlanInputs) -> Choice[int]:
    workload, count = inputs.workload, max(1, int(inputs.machine.cpus))
    if inputs.settings.threads:
        return given(inputs.settings.threads)
    if inputs.machine.omp_threads:
        return Choice(inputs.machine.omp_threads, "as OMP_NUM_THREADS asks")
    if inputs.gpu:
        return Choice(1, "the GPU computes, which leaves the CPUs for data loading")
    if workload.parameters < _TINY_PARAMETERS and workload.batch_bytes < _TINY_BATCH_BYTES:
        return Choice(1, "a step is too small to split across threads")
    if count > _MAX_THREADS:
        return Choice(_MAX_THREADS, f"of {_cpus(inputs)}; more would mostly wait for each other")
    return Choice(count, f"to match {_cpus(inputs)}")


def workers(inputs: PlanInputs) -> Choice[int]:
    if inputs.settings.workers is not None:
        return given(inputs.settings.workers)
    fraction = 0.75 if inputs.gpu else 0.25
    count = int(inputs.machine.cpus * fraction)
    if count > _MAX_WORKERS:
        return Choice(_MAX_WORKERS, f"of {_cpus(inputs)}; more workers would mostly be idle")
    if count < 1:
        return Choice(1, f"one worker loads ahead, given {_cpus(inputs)}")
    return Choice(count, f"{fraction:.0%} of {_cpus(inputs)}")


def readers(inputs: PlanInputs) -> Choice[str]:
    asked = inputs.settings.readers
    if inputs.workload.read_in_processes:
        return Choice(
            "processes", "a torch Dataset uses the global RNGs, which threads would share", warn=asked == "threads"
        )
    if asked:
        return given(asked)
    if _tries_processes(inputs):
        reason = "switches to processes if training waits for data and they measure faster"
        return Choice("threads", reason, is_provisional=True)
    return Choice("threads", "worker threads need no shared memory")


def _tries_processes(inputs: PlanInputs) -> bool:
    settings, workload, count = inputs.settings, inputs.workload, workers(inputs).value
    # Each process holds a whole batch, and sends a copy of it.
    fits = 2 * (count + _MAX_PREFETCH) * workload.batch_bytes < inputs.machine.memory_bytes / 4
    return workload.decodes_pictures and not settings.readers and not settings.deterministic and count > 1 and fits


def pixel_cache(inputs: PlanInputs) -> Choice[bool]:
    asked = inputs.settings.pixel_cache
    if not inputs.workload.decodes_pictures:
        return not_applicable(asked, "only image files use it")
    if asked is not None:
        return given(asked)
    if inputs.workload.epochs <= 1:
        return Choice(False, "each image is read only once")
    if data_on_device(inputs).value and inputs.machine.ranks == 1:
        return Choice(True, "a fallback, filled only if the images cannot stay on the device")
    return Choice(True, "images are decoded in the first epoch only, as far as memory and disk allow")


def prefetch(inputs: PlanInputs) -> Choice[int]:
    asked = inputs.settings.prefetch
    if workers(inputs).value == 0:
        return Choice(0, "there are no workers to load ahead", warn=bool(asked))
    if asked is not None:
        return given(asked)
    fitting = int(inputs.machine.memory_bytes * _PREFETCH_MEMORY_FRACTION / max(1, inputs.workload.batch_bytes))
    if fitting < _MAX_PREFETCH:
        return Choice(max(1, fitting), "more batches would take over 10% of RAM")
    return Choice(_MAX_PREFETCH, "batches loaded ahead, across epochs too")


def shared_memory(inputs: PlanInputs) -> Choice[bool]:
    count, asked = workers(inputs).value, inputs.settings.shared_memory
    if (readers(inputs).value == "threads" and not _tries_processes(inputs)) or not count:
        return not_applicable(asked, "only worker processes use it")
    if asked is not None:
        return given(asked)
    free = f"the {inputs.machine.shm_bytes / 2**20:,.0f} MB of shared memory"
    if not fit_in_shared_memory(inputs.workload.batch_bytes, count, prefetch(inputs).value, inputs.machine.shm_bytes):
        return Choice(False, f"batches could fill {free}, so they go through pipes; docker run --shm-size adds more")
    return Choice(True, f"the workers' batches fit in {free}")


def fit_in_shared_memory(batch_bytes: int, workers: int, prefetch: int, free_bytes: int) -> bool:
    # Training's batches stay in flight while validation has its own; and batches may differ in size.
    return 2 * (prefetch + workers + 2) * batch_bytes <= free_bytes / 2


def pin_memory(inputs: PlanInputs) -> Choice[bool]:
    asked = inputs.settings.pin_memory
    if inputs.gpu is None:
        return not_applicable(asked, NO_GPU)
    return Choice(True, "host-to-GPU copies do not block") if asked is None else given(asked)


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
