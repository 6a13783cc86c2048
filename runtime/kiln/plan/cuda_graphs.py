"""Whether the step is replayed as a CUDA graph. Whatever a trial on one GPU cannot verify stays eager."""

from dataclasses import replace

from kiln.plan.choice import Choice, given, impossible
from kiln.plan.compute import CLEAR_GAIN, eager_variant, fused_optimizer, gain_of, precision
from kiln.plan.data_on_device import data_on_device
from kiln.plan.inputs import NO_GPU, PlanInputs
from kiln.plan.measurements import Variant
from kiln.plan.micro_batch import gradient_checkpointing, spare_bytes, step_bytes
from kiln.settings.optimizers import OPTIMIZERS

_POOL_SIZE = 1.3
"""Relative to what an eager step takes: graphs of many shapes leave gaps in the pool that they share."""


def ruled_out(inputs: PlanInputs) -> Choice[bool] | None:
    """The choice not to capture, where that is clear without trying."""
    asked = inputs.settings.cuda_graphs
    if asked is False:
        return given(False)
    if not asked and inputs.gpu is None:
        return Choice(False, NO_GPU)
    if failure := inputs.measurements.cuda_graphs_failure:
        return Choice(False, f"they failed before, so the step runs in eager mode: {failure}", warn=True)
    if obstacle := _obstacle(inputs):
        return impossible(asked, obstacle)
    if asked:
        return None
    if not inputs.workload.is_capturable:
        return Choice(False, "a replay skips the task's Python code; set capturable = True on the task to allow it")
    if inputs.settings.deterministic:
        return Choice(False, "choosing them needs timings, which --deterministic rules out")
    if inputs.measurements.step_seconds(eager_variant(inputs)) is None:
        return Choice(False, "the run has too few steps to be worth a trial")
    step, spare = step_bytes(inputs), spare_bytes(inputs)
    images = data_on_device(inputs).value * inputs.workload.image_bytes
    # The graphs' pool takes the place of the step's memory, unless a warm-up needs that beside it.
    copies = _POOL_SIZE - 1 if inputs.workload.warms_up_once else _POOL_SIZE
    if step is None or spare is None or copies * (step - inputs.workload.resident_bytes) > spare - images:
        return Choice(False, "the graphs keep memory of their own for activations and gradients, which does not fit")
    return None


def _obstacle(inputs: PlanInputs) -> str | None:
    optimizer = inputs.settings.optimizer
    obstacles = {
        "not supported yet with several ranks or --fsdp": inputs.machine.ranks > 1 or inputs.settings.fsdp,
        "not supported yet with fp16's gradient scaler": precision(inputs).value == "fp16",
        "not supported yet with gradient checkpointing": gradient_checkpointing(inputs).value,
        f"they need a fused optimizer, and {optimizer} has none": not OPTIMIZERS[optimizer].has_fused_kernel,
        "they need the fused optimizer": not fused_optimizer(inputs).value,
    }
    return next((reason for reason, applies in obstacles.items() if applies), inputs.workload.graph_obstacle)


def graphed(inputs: PlanInputs, variant: Variant) -> Variant | None:
    """The variant to try against `variant`, if there is one."""
    return None if ruled_out(inputs) else replace(variant, cuda_graphs=True)


def fastest(inputs: PlanInputs, variant: Variant) -> Variant:
    return replace(variant, cuda_graphs=cuda_graphs(inputs, variant).value)


def cuda_graphs(inputs: PlanInputs, variant: Variant) -> Choice[bool]:
    """`variant` has the other choices."""
    if refusal := ruled_out(inputs):
        return refusal
    asked, trial = inputs.settings.cuda_graphs, inputs.measurements.trial_of(replace(variant, cuda_graphs=True))
    if trial is None:
        return Choice(False, "they have not been tried")
    if trial.failure:
        return impossible(asked, f"the trial failed, so the step runs in eager mode: {trial.failure}")
    if asked and inputs.gpu is None:
        return Choice(True, "there is no GPU, so the step runs on static buffers and nothing is captured", warn=True)
    if asked:
        return given(True)
    gain = gain_of(inputs, trial.variant, over=variant) or 0
    # A draw is enough. The trial has no shorter batches, and no loader threads that compete with the launches.
    return Choice(gain > 1 / CLEAR_GAIN, f"measured {gain:.2f}× the speed without them, with the same loss and weights")
