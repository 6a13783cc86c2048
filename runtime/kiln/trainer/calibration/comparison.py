"""A few steps whose losses and weights show whether two ways of training are the same."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from kiln.data.loading.batch import Batch
from kiln.trainer.engine import Engine

# Learning rates. Only one step updates, since kernel noise grows over several. It is exact in float32, as in a graph.
_RATES = (0.0, 0.0, 2.0**-13, 0.0)
_VALUES_PER_TENSOR = 4096


@dataclass(frozen=True)
class Difference:
    """Both are relative: to the largest loss, and to how far the steps moved the weights."""

    loss: float
    weights: float

    def is_within(self, limit: "Difference") -> bool:
        return self.loss <= limit.loss and self.weights <= limit.weights

    def __str__(self) -> str:
        return f"the loss differs by {self.loss:.2g}, and the weights' change by {self.weights:.2g}"


@dataclass(frozen=True)
class Outcome:
    losses: Tensor
    weight_changes: Tensor
    buffer_changes: Tensor

    def against(self, reference: "Outcome") -> Difference:
        changes = [(self.weight_changes, reference.weight_changes), (self.buffer_changes, reference.buffer_changes)]
        return Difference(
            _ratio((self.losses - reference.losses).abs().max(), reference.losses.abs().max()),
            max(_ratio((own - theirs).norm(), theirs.norm()) for own, theirs in changes),
        )


def outcome_of(engine: Engine, batch: Batch) -> Outcome:
    """Leaves the model changed."""
    before = _sampled(engine.model)
    losses = [trial_step(engine, batch, number) for number in range(len(_RATES))]
    weights, buffers = (now - then for now, then in zip(_sampled(engine.model), before, strict=True))
    return Outcome(torch.stack(losses).double().cpu(), weights, buffers)


def trial_step(engine: Engine, batch: Batch, number: int) -> Tensor:
    """Trial steps share the batch's shapes, and differ in sample order, sample weights, divisor and seed."""
    engine.device.seed(number)
    weights = torch.linspace(1, 2 + number, len(batch))
    tensors = {name: tensor.roll(number, 0) for name, tensor in batch.tensors.items()}
    varied = replace(
        batch, tensors=tensors, weights=weights, total_weight=float(weights.sum()), is_real=None, has_weight=None
    )
    return engine.step(varied, _RATES[number])


def _sampled(model: nn.Module) -> tuple[Tensor, ...]:
    trained = [weight.detach() for weight in model.parameters() if weight.requires_grad]
    statistics = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
    return tuple(
        torch.cat([torch.zeros(1), *(_some_of(tensor).cpu() for tensor in tensors)]).double()
        for tensors in (trained, statistics)
    )


def _some_of(tensor: Tensor) -> Tensor:
    """A mask's infinities never change, and would make every difference NaN."""
    return tensor.flatten()[:: 1 + tensor.numel() // _VALUES_PER_TENSOR].nan_to_num(math.nan, 0, 0)


def _ratio(error: Tensor, size: Tensor) -> float:
    """Infinite for a NaN, which no comparison would catch."""
    ratio = float(error / size) if error else 0.0
    return math.inf if math.isnan(ratio) else ratio
