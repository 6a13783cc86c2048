"""Rules for the allocators."""

from kiln.plan.choice import Choice, given, impossible
from kiln.plan.inputs import NO_CPU, NO_GPU, PlanInputs
from kiln.system.machine.allocator import EXPANDABLE_SEGMENTS

_MAX_FRACTION = 0.95
_MIN_FRACTION = 0.05
_CONTEXT_BYTES = 768 * 2**20
"""Room for CUDA's context and libraries, which allocate outside torch."""


def memory_fraction(inputs: PlanInputs) -> Choice[float | None]:
    gpu, asked = inputs.gpu, inputs.settings.memory_fraction
    if gpu is None:
        return Choice(None, NO_GPU, warn=asked is not None)
    if asked:
        return given(asked)
    if not inputs.settings.deterministic and gpu.free_bytes < 0.9 * gpu.total_bytes:
        free = (gpu.free_bytes - _CONTEXT_BYTES) / gpu.total_bytes
        return Choice(
            max(_MIN_FRACTION, round(free, 2)), f"only {gpu.free_bytes / 2**30:.1f} GiB of GPU memory is free"
        )
    return Choice(_MAX_FRACTION, "leaves room for the CUDA context and libraries")


def allocator(inputs: PlanInputs) -> Choice[str]:
    if inputs.gpu is None:
        return Choice("default", NO_GPU)
    if inputs.settings.allocator:
        return given(inputs.settings.allocator)
    if failure := inputs.machine.expandable_segments_failure:
        return Choice("default", f"expandable segments fail on this GPU ({failure})")
    return Choice(EXPANDABLE_SEGMENTS, "reduces memory fragmentation")


def keep_memory(inputs: PlanInputs) -> Choice[bool]:
    asked = inputs.settings.keep_memory
    if inputs.gpu:
        return impossible(asked, NO_CPU)
    if asked is None and inputs.settings.gradient_checkpointing:
        return Choice(False, "it would hold on to much of the memory that gradient checkpointing saves")
    return Choice(True, "each step reuses freed memory, which avoids page faults") if asked is None else given(asked)
