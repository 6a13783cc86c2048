"""Describes what holds the memory, for diagnosing an out-of-memory error."""

import gc
import warnings
from collections import Counter
from functools import lru_cache

import torch
from torch import Tensor

from kiln.observe.diagnosis.memory_pressure import GpuMemory
from kiln.system.checks.finding import size
from kiln.system.machine.usage import own_memory_bytes, read_usage

_KINDS_SHOWN = 20


def gpu_memory() -> GpuMemory | None:
    """From the allocator's statistics, so nothing waits for the GPU."""
    if not torch.cuda.is_initialized() or not (stats := torch.cuda.memory_stats_as_nested_dict()):
        return None
    return GpuMemory(
        allocated_bytes=stats["allocated_bytes"]["all"]["current"],
        peak_bytes=stats["allocated_bytes"]["all"]["peak"],
        reserved_bytes=stats["reserved_bytes"]["all"]["current"],
        limit_bytes=torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory,
        graph_bytes=_graph_bytes(stats["reserved_bytes"]["all"]["allocated"], stats["reserved_bytes"]["all"]["freed"]),
    )


@lru_cache(maxsize=1)
def _graph_bytes(ever_reserved: int, ever_released: int) -> int:
    """A snapshot is slow, so it is taken only when the reservations have changed."""
    segments = torch.cuda.memory_snapshot()
    return sum(each["total_size"] for each in segments if tuple(each.get("segment_pool_id", (0, 0))) != (0, 0))


def memory_summary(occasion: str) -> str:
    usage = read_usage()
    lines = [
        occasion,
        "",
        f"container: {size(usage.memory_bytes)} of {size(usage.memory_limit_bytes)}",
        f"this process: {size(own_memory_bytes())}",
        f"shared memory: {size(usage.shm_bytes)} of {size(usage.shm_limit_bytes)}",
    ]
    if gpu := gpu_memory():
        lines.append(f"GPU: {size(gpu.allocated_bytes)} in tensors, {size(gpu.reserved_bytes)} reserved")
    lines += ["", "The largest tensors that Python holds. Many of one shape suggest a leak.", *_largest_tensors()]
    return "\n".join([*lines, "", torch.cuda.memory_summary() if gpu else ""])


def _largest_tensors() -> list[str]:
    counts: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some of torch's deprecated objects warn when they are looked at
        for tensor in gc.get_objects():
            if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
                kind = f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')} on {tensor.device}"
                counts[kind] += 1
                totals[kind] += tensor.nbytes
    return [f"{size(total):>10}  {counts[kind]:>6,} × {kind}" for kind, total in totals.most_common(_KINDS_SHOWN)]
