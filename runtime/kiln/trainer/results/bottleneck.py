"""Says whether data, the host or compute limited a run, and what to change."""

from kiln.plan import Plan

_STARVED = 0.1
_IDLE, _BUSY = 0.7, 0.85


def bottleneck_of(plan: Plan, waiting: float, gpu_utilization: float | None = None) -> dict[str, object]:
    """`waiting` is the fraction of the training time that the loop waited for data."""
    # The loop runs ahead of the GPU, so it can wait while the GPU still has work.
    if waiting > _STARVED and (gpu_utilization or 0) < _BUSY:
        by, advice = "data", advice_for_data(plan)
    elif gpu_utilization is not None and gpu_utilization < _IDLE:
        by, advice = "host", _for_host(plan)
    else:
        by, advice = "compute", _for_compute(plan)
    of_gpu = {} if plan.device.value == "cpu" else {"gpu_utilization": gpu_utilization}
    return {"by": by, "data_wait_share": round(waiting, 4), **of_gpu, "advice": advice}


def advice_for_data(plan: Plan) -> str:
    if not plan.workers.is_open:
        return "raise --workers, or leave it at auto"
    if not plan.data_on_device.value and not plan.data_on_device.is_open:
        return "leave --data-on-device at auto"
    if not plan.pixel_cache.value and not plan.pixel_cache.is_open and not plan.data_on_device.value:
        return "leave --pixel-cache at auto"
    if plan.readers.value == "threads" and plan.workers.value >= 4 and not plan.readers.is_open:
        return "leave --readers at auto; otherwise put the data on a local disk, or rent more CPUs"
    return "raise --workers if CPUs are idle; otherwise put the data on a local disk, or rent more CPUs"


def _for_host(plan: Plan) -> str:
    graphs = plan.cuda_graphs
    if graphs.value:
        return "raise --batch-size, or rent a faster CPU"
    if not graphs.is_open:
        return "leave --cuda-graphs at auto"
    return f"raise --batch-size, or keep `.item()` and `.cpu()` out of the step; CUDA graphs are off: {graphs.reason}"


def _for_compute(plan: Plan) -> str:
    if plan.device.value == "cpu":
        return "use a GPU"
    if plan.precision.value == "fp32" and not plan.precision.is_open:
        return "leave --precision at auto"
    if plan.gradient_checkpointing.value:
        return "use a GPU with more memory, to avoid gradient checkpointing"
    if not plan.compile.value and not plan.compile.is_open:
        return "leave --compile at auto"
    return "try a larger --batch-size; otherwise use more GPUs, or a faster one"
