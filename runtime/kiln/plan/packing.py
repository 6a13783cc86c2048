"""Rules for a language model's packed micro-batches."""

from kiln.plan.choice import Choice, given
from kiln.plan.inputs import NO_LANGUAGE_MODEL, PlanInputs

_TOKENS_ON_A_CPU = 512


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
    if not facts or not facts.is_packed or inputs.gpu or inputs.settings.micro_batch_size:
        return None
    size = max(1, _TOKENS_ON_A_CPU // facts.longest_sample)
    return Choice(size, f"up to {size * facts.longest_sample:,} tokens; on a CPU, more would only take more memory")
