"""Detects GPU memory fragmentation, and container memory that is nearly full."""

import re
from dataclasses import dataclass

from kiln.observe.events import Warned
from kiln.system.checks.finding import size
from kiln.system.machine.usage import Usage

_UNUSED_OF_GPU, _UNUSED_OF_PEAK = 0.2, 0.25
_NEARLY_FULL = 0.9
_LESS_MEMORY = "lower --workers, --prefetch or --micro-batch-size, or give the container more memory."


@dataclass(frozen=True, kw_only=True)
class GpuMemory:
    """As torch's CUDA allocator reports it."""

    allocated_bytes: int
    peak_bytes: int
    reserved_bytes: int
    limit_bytes: int
    graph_bytes: int = 0
    """What CUDA graphs have reserved. They use it all the time, though the allocator counts it as free."""


def fragmentation_warning(memory: GpuMemory, allocator: str) -> Warned | None:
    """Compares with the peak, since between steps any healthy run has freed most of what a step needs."""
    unused = memory.reserved_bytes - memory.graph_bytes - memory.peak_bytes
    if unused <= max(_UNUSED_OF_GPU * memory.limit_bytes, _UNUSED_OF_PEAK * memory.peak_bytes):
        return None
    cause = (
        f"GPU memory is fragmented: torch has reserved {size(memory.reserved_bytes)} "
        f"of {size(memory.limit_bytes)}, but has allocated at most {size(memory.peak_bytes)}."
    )
    collect = "garbage_collection_threshold:0.8"
    if re.search(r"expandable_segments: *True", allocator):
        return Warned(cause=cause, fix=f"add --allocator expandable_segments:True,{collect}, and use fewer shapes.")
    fallback = f"if the GPU does not support that, use --allocator max_split_size_mb:128,{collect}"
    return Warned(cause=cause, fix=f"add --allocator expandable_segments:True; {fallback}.")


def memory_pressure_warning(usage: Usage, fix: str = _LESS_MEMORY) -> Warned | None:
    if usage.memory_bytes <= _NEARLY_FULL * usage.memory_limit_bytes:
        return None
    used = f"{size(usage.memory_bytes)} of {size(usage.memory_limit_bytes)}"
    return Warned(
        cause=f"the container's memory is nearly full, at {used}; when it is full, the kernel kills the run.",
        fix=fix,
    )
