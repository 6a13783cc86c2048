"""Makes the ranks' plans agree wherever they must."""

from dataclasses import replace

from kiln.plan.choice import Choice, Plan


def merge_plans(plans: list[Plan], rank: int) -> Plan:
    """Takes the most cautious of each measured choice. Each rank keeps its own device, threads and workers."""
    precisions = {plan.precision.value for plan in plans}
    common = Choice(
        "fp32" if "fp32" in precisions else "fp16", "the ranks' hardware differs, and all of it supports this"
    )
    return replace(
        plans[rank],
        precision=plans[0].precision if len(precisions) == 1 else common,
        channels_last=plans[0].channels_last,
        compile=min((plan.compile for plan in plans), key=lambda choice: choice.value),
        compile_mode=min(plans, key=lambda plan: plan.compile.value).compile_mode,
        micro_batch_size=min((plan.micro_batch_size for plan in plans), key=lambda choice: choice.value),
        gradient_checkpointing=max((plan.gradient_checkpointing for plan in plans), key=lambda choice: choice.value),
    )
