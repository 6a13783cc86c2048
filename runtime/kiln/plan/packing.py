"""Rules for a language model's packed micro-batches."""

from kiln.plan.choice import Choice, given
from kiln.plan.inputs import NO_LANGUAGE_MODEL, PlanInputs

_TOKENS_ON_A_CPU = 512
_FEWEST_TOKENS_ON_A_GPU = 4096
_WORK_ON_A_GPU = 6e12
"""Tokens × parameters that keep a GPU busy. Hopper and Blackwell in data centers take twice that."""


def packing(inputs: PlanInputs) -> Choice[bool]:
    if not (facts := inputs.workload.packing):
        return Choice(False, NO_LANGUAGE_MODEL)
    logits = "; its logits cannot be computed in chunks" if facts.has_full_logits else ""
    if not inputs.settings.packing:
        return given(False)
    if facts.is_packed:
        how = "by FlashAttention" if facts.has_varlen else "by a mask" if inputs.gpu else "one at a time"
        return Choice(True, f"no padding, and attention within each sequence, {how}")
    if facts.joins_documents:
        return Choice(
            True, f"a text can attend to the one before it: {facts.obstacle or 'as when the run began'}{logits}"
        )
    return Choice(False, f"batches are padded: {facts.obstacle}{logits}")


def useful_micro_batch(inputs: PlanInputs) -> Choice[int] | None:
    """The size beyond which a packed micro-batch is no faster, if there is one."""
    facts = inputs.workload.packing
    if not facts or not facts.is_packed or inputs.settings.micro_batch_size:
        return None
    tokens = _TOKENS_ON_A_CPU
    if gpu := inputs.gpu:
        if inputs.machine.ranks > 1:  # with no CUDA graphs, each micro-batch costs its launches and collectives
            return None
        tokens = max(_FEWEST_TOKENS_ON_A_GPU, int(_WORK_ON_A_GPU / max(1, inputs.workload.parameters)))
        tokens *= 2 if gpu.capability[0] in (9, 10) else 1
    size, where = max(1, tokens // facts.longest_sample), "this GPU" if gpu else "a CPU"
    return Choice(size, f"up to {size * facts.longest_sample:,} tokens; on {where}, more would only take more memory")
