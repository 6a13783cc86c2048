"""A model on its device with its optimiser: one training step, or the scores of one batch."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from kiln.data.batch import Batch
from kiln.data.source import lengths_of
from kiln.engine.device import Device
from kiln.engine.failures import is_out_of_memory
from kiln.engine.team import Team
from kiln.engine.verdicts import verdicts_on
from kiln.errors import InputError, MemoryRanOut
from kiln.plan import Load, Variant
from kiln.tasks import Task, Tensors

Result = TypeVar("Result")


class Learner:
    load: Load
    verdicts: list[Tensor]
    """On the batch that was last scored, if the task classifies."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        device: Device,
        variant: Variant,
        *,
        lr: float,
        weight_decay: float = 0,
        clip: float = 0,
        load: Load | None = None,
        team: Team | None = None,
    ) -> None:
        self.task = task
        self.model = model
        self.device = device
        self.team = team or Team()
        self._variant = variant
        self._clip = clip
        self.on_shortage: Callable[[Exception], None] = lambda error: None
        self._take_on(load or device.plan.load)
        self._spread = self.team.spread(model, device, variant, skips_parameters=task.skips_parameters)
        ragged = (lengths := lengths_of(task.train_set)) is not None and bool(np.ptp(lengths))
        self._training_model = device.compiled(self._spread, variant, ragged=ragged)
        fused = device.plan.fused_optimizer.value
        self.optimizer = task.build_optimizer(model, lr=lr, weight_decay=weight_decay, fused=fused)
        self.scaler = device.scaler(variant)
        # A task's own optimiser may give its groups different rates.
        self._lr_shares = [group["lr"] / lr for group in self.optimizer.param_groups]
        model.train()

    def step(self, batch: Batch, lr: float) -> Tensor:
        """Updates the weights, and returns the mean loss without waiting for the device.

        The batch's total weight is that of all ranks.
        """
        if not batch.total_weight:
            return torch.zeros((), device=self.device.target)
        loss = self._within_memory(self.accumulate, batch)
        for group, lr_share in zip(self.optimizer.param_groups, self._lr_shares, strict=True):
            group["lr"] = lr * lr_share
        if self._clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return self.team.mean(loss)

    def accumulate(self, batch: Batch) -> Tensor:
        """Adds the batch's gradients, one micro-batch after another."""
        loss = torch.zeros((), device=self.device.target)
        parts = list(self.device.upload(batch).split(self.load.samples))
        for number, (tensors, weights) in enumerate(parts, start=1):
            with self.team.exchanging(self._spread, now=number == len(parts)):
                losses = self._forward(self._training_model, tensors)[2]
                # The ranks' gradients are averaged, not added.
                share = _weighted_sum(losses, weights) / (batch.total_weight / self.team.size)
                self.scaler.scale(share).backward()
            loss += share.detach()
        return loss

    def score(self, batch: Batch) -> Tensors:
        """Weighted sums of the loss and of each metric. Eager: a second compilation would not pay."""
        return self._within_memory(self._score, batch)

    @torch.no_grad()
    def _score(self, batch: Batch) -> Tensors:
        sums: Tensors = {}
        self.verdicts = []
        for tensors, weights in self.device.upload(batch).split(self.load.samples):
            prepared, outputs, losses = self._forward(self.model, tensors)
            for name, values in ({"loss": losses} | self.task.metrics(outputs, prepared)).items():
                sums[name] = sums.get(name, 0) + _weighted_sum(values, weights).double()
            if "accuracy" in sums and (scored := self.task.class_scores(outputs, prepared)):
                self.verdicts.append(verdicts_on(*scored))
        return sums

    def _within_memory(self, work: Callable[[Batch], Result], batch: Batch) -> Result:
        while True:
            try:
                return work(batch)
            except (RuntimeError, MemoryError) as error:
                lighter = self._lighter_load(len(batch)) if is_out_of_memory(error) else None
                if lighter is None:
                    raise
                self.on_shortage(error)
                if self.team.size > 1:  # the others wait in a collective, and cannot be told
                    cause = f"memory ran out on rank {self.team.rank}, with {self.load}."
                    self.load = lighter
                    raise MemoryRanOut(cause, f"run the same command again: it goes on with {lighter}.") from None
            # Only out here has the failed attempt let go of its tensors.
            self.optimizer.zero_grad()
            self.device.release_cache()
            self._take_on(lighter)

    def _lighter_load(self, samples: int) -> Load | None:
        at_once = min(samples, self.load.samples)
        if at_once > 1:
            return Load(-(-at_once // 2), self.load.checkpointing)
        may_checkpoint = not self.load.checkpointing and self.device.plan.gradient_checkpointing.is_open
        return Load(1, checkpointing=True) if may_checkpoint else None

    def _take_on(self, load: Load) -> None:
        self.load = load
        if load.checkpointing:
            self.task.checkpoint_gradients(self.model)

    def _forward(self, model: nn.Module, tensors: Tensors) -> tuple[Tensors, Any, Tensor]:
        prepared = self.task.prepare(tensors)
        prepared = {name: self.device.lay_out(tensor, self._variant) for name, tensor in prepared.items()}
        with self.device.autocast(self._variant):
            outputs = self.task.forward(model, prepared)
            return prepared, outputs, self.task.loss(outputs, prepared)


def _weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.shape[:1] != weights.shape:
        given = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        cause = f"a task's loss and metrics give one value a sample, not {given} for {len(weights)} samples."
        raise InputError(cause, 'pass reduction="none" to the loss, and take no mean.')
    values = values.float()
    return ((values.flatten(1).mean(1) if values.ndim > 1 else values) * weights).sum()
