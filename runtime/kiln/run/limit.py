"""Says whether data or compute limited a run, and what to change."""

from kiln.plan import Plan

_STARVED = 0.1


def limit_of(plan: Plan, waiting: float) -> dict[str, object]:
    """`waiting` is the share of the training time in which the loop had no batch."""
    by, advice = ("data", advice_for_data(plan)) if waiting > _STARVED else ("compute", _for_compute(plan))
    return {"by": by, "data_wait_share": round(waiting, 4), "advice": advice}


def advice_for_data(plan: Plan) -> str:
    if not plan.workers.is_open:
        return "raise --workers, or leave it at auto"
    if not plan.pixel_cache.value and not plan.pixel_cache.is_open:
        return "leave --pixel-cache at auto"
    if plan.readers.value == "threads" and plan.workers.value >= 4:
        return "try --readers processes; else put the data on a local disk, or rent more CPUs"
    return "raise --workers if CPUs are idle; else put the data on a local disk, or rent more CPUs"


def _for_compute(plan: Plan) -> str:
    if plan.device.value == "cpu":
        return "use a GPU"
    if plan.precision.value == "fp32" and not plan.precision.is_open:
        return "leave --precision at auto"
    if plan.gradient_checkpointing.value:
        return "use a card with more memory, which needs no gradient checkpointing"
    if not plan.compile.value and not plan.compile.is_open:
        return "leave --compile at auto"
    return "try a larger --batch-size; else it takes more cards, or a faster one"
