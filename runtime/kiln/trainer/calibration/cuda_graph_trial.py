"""Checks that a replayed step gives the loss and the weights of the eager one."""

from dataclasses import dataclass, replace

from torch import nn

from kiln.data.loading.batch import Batch
from kiln.plan import Variant
from kiln.tasks import Task
from kiln.trainer.calibration.comparison import Difference, Outcome, outcome_of, trial_step
from kiln.trainer.calibration.op_recorder import StepRecorder
from kiln.trainer.calibration.preserve_state import preserve_state
from kiln.trainer.calibration.timing import step_seconds
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine

SAME = Difference(loss=1e-4, weights=1e-3)
_NOISE_FACTOR = 3
_MAX_NOISE = Difference(loss=0.01, weights=0.2)
"""Beyond it, a wrong step could pass for a noisy one."""
_RECORDED_STEPS = 2


@dataclass(frozen=True)
class TrialSteps:
    """What trial steps are made of."""

    task: Task
    model: nn.Module
    device: Device
    batch: Batch
    max_grad_norm: float = 0
    optimizer: str = "adamw"

    def engine(self, variant: Variant) -> Engine:
        return Engine(
            self.task,
            self.model,
            self.device,
            variant,
            lr=1,
            max_grad_norm=self.max_grad_norm,
            optimizer=self.optimizer,
        )


@dataclass(frozen=True, kw_only=True)
class GraphResult:
    failure: str | None
    difference: Difference | None = None
    step_seconds: float | None = None


def try_graph(steps: TrialSteps, variant: Variant) -> GraphResult:
    if obstacle := replay_obstacle(steps, variant):
        return GraphResult(failure=obstacle)
    reference = _eager(steps, variant)
    with preserve_state(steps.model, steps.device):
        engine = steps.engine(variant)
        difference = outcome_of(engine, steps.batch).against(reference)
        seconds = step_seconds(engine, steps.batch)
    assert engine.graph_step
    failure = engine.graph_step.failure
    del engine  # and its graph's memory
    if not failure and not difference.is_within(SAME):
        # Kernels with atomic adds vary from run to run. The weights show by how much; one loss cannot.
        noise = _eager(steps, variant).against(reference).weights
        allowed = replace(_MAX_NOISE, weights=min(_MAX_NOISE.weights, SAME.weights + _NOISE_FACTOR * noise))
        failure = None if noise and difference.is_within(allowed) else f"against the eager step, {difference}"
    return GraphResult(failure=failure, difference=difference, step_seconds=seconds)


def replay_obstacle(steps: TrialSteps, variant: Variant) -> str | None:
    """Finds most causes of a wrong replay or a failed capture, with no capture."""
    with preserve_state(steps.model, steps.device):
        engine = steps.engine(replace(variant, compile=False))
        assert engine.graph_step
        engine.graph_step.capture = recorder = StepRecorder(steps.device.target)
        for number in range(1 + _RECORDED_STEPS):
            trial_step(engine, steps.batch, number)
    obstacle = engine.graph_step.failure or recorder.obstacle()
    if obstacle and not all(group.get("fused") for group in engine.optimizer.param_groups):
        return f"{obstacle}; an optimizer reads its learning rate back unless build_optimizer passes it fused=fused"
    return obstacle


def _eager(steps: TrialSteps, variant: Variant) -> Outcome:
    padded = replace(steps.batch, tensors=steps.task.pad_for_graph(steps.batch.tensors))  # dropout depends on shapes
    with preserve_state(steps.model, steps.device):
        engine = steps.engine(replace(variant, cuda_graphs=False))
        engine.few_shapes = True
        return outcome_of(engine, padded)
