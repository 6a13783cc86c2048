"""Checks that a replayed step gives the loss and the weights of the eager one."""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from kiln.calibrate.comparison import Difference, Outcome, outcome_of, trial_step
from kiln.calibrate.recording import Recorder
from kiln.calibrate.untouched import untouched
from kiln.data.batch import Batch
from kiln.engine.device import Device
from kiln.engine.learner import Learner
from kiln.plan import Variant
from kiln.tasks import Task

SAME = Difference(loss=1e-4, weights=1e-3)
_NOISE_FACTOR = 3
_MOST_NOISE = Difference(loss=0.01, weights=0.2)
"""Beyond it, a wrong step could pass for a noisy one."""
_RECORDED_STEPS = 2


def replay_obstacle(task: Task, model: nn.Module, device: Device, variant: Variant, batch: Batch) -> str | None:
    """Finds most causes of a wrong replay or a failed capture, with no capture."""
    with untouched(model, device):
        learner = Learner(task, model, device, replace(variant, compile=False, cuda_graphs=True), lr=1)
        assert learner.static_step
        learner.static_step.capture = recorder = Recorder(device.target)
        for number in range(1 + _RECORDED_STEPS):
            trial_step(learner, batch, number)
    return learner.static_step.failure or recorder.obstacle()


def compare_with_eager(
    task: Task, model: nn.Module, device: Device, variant: Variant, batch: Batch, then: Callable[[Learner], None]
) -> tuple[Difference, str | None]:
    """The difference, and why it is not to be trusted. `then` gets the learner, with its graph captured."""

    def eager() -> Outcome:
        padded = replace(batch, tensors=task.pad_for_graph(batch.tensors))  # dropout depends on the shapes
        with untouched(model, device):
            return outcome_of(Learner(task, model, device, replace(variant, cuda_graphs=False), lr=1), padded)

    def graphed() -> tuple[Outcome, str | None]:
        with untouched(model, device):
            learner = Learner(task, model, device, variant, lr=1)
            outcome = outcome_of(learner, batch)
            then(learner)
        assert learner.static_step
        return outcome, learner.static_step.failure

    reference, (outcome, failure) = eager(), graphed()
    difference = outcome.against(reference)
    if failure or difference.is_within(SAME):
        return difference, failure
    noise = eager().against(reference)  # kernels with atomic sums differ from themselves
    allowed = Difference(SAME.loss + _NOISE_FACTOR * noise.loss, SAME.weights + _NOISE_FACTOR * noise.weights)
    is_noise = difference.is_within(allowed) and difference.is_within(_MOST_NOISE)
    return difference, None if is_noise else f"against the eager step, {difference}"
