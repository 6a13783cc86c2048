"""A model on its device with its optimiser: one training step, or the scores of one batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from kiln.data.loading.batch import Batch
from kiln.data.loading.source import lengths_of
from kiln.data.vision.dataset import stores_of
from kiln.errors import InputError, MemoryRanOut
from kiln.plan import Load, Variant
from kiln.tasks import Task, Tensors
from kiln.trainer.confusion_matrix import verdicts_on
from kiln.trainer.cuda_graph_step import StaticStep
from kiln.trainer.device import Device
from kiln.trainer.failures import is_out_of_memory
from kiln.trainer.strategy import Team
from kiln.trainer.torch_compile import CompiledParts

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
        self.has_freed_images = False
        self._is_updating = False
        self._take_on(load or device.plan.load)
        self._spread = self.team.spread(model, device, variant, skips_parameters=task.skips_parameters)
        self._compiled = self._compile()
        fused = device.plan.fused_optimizer.value
        self.optimizer = task.build_optimizer(model, lr=lr, weight_decay=weight_decay, fused=fused)
        self.scaler = device.scaler(variant)
        # A task's own optimiser may give its groups different rates.
        self._lr_shares = [group["lr"] / lr for group in self.optimizer.param_groups]
        self.static_step = StaticStep(self) if variant.cuda_graphs else None
        model.train()

    def step(self, batch: Batch, lr: float) -> Tensor:
        """Updates the weights, and returns the mean loss without waiting for the device.

        The batch's total weight is that of all ranks.
        """
        if not batch.total_weight:
            return torch.zeros((), device=self.device.target)
        rates = [lr * share for share in self._lr_shares]
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        return self.team.mean(self._within_memory(partial(self._step, rates), batch))

    def _step(self, rates: list[float], batch: Batch) -> Tensor:
        if self.static_step:
            return self.static_step(self.device.upload(batch), rates)
        loss = self.accumulate(batch)
        self.update()
        return loss

    def accumulate(self, batch: Batch) -> Tensor:
        """Adds the batch's gradients."""
        # The ranks' gradients are averaged, not added. A tensor, to round as a graph does.
        divisor = torch.full((), batch.total_weight / self.team.size, device=self.device.target)
        return self.forward_backward(self.device.upload(batch), divisor)

    def forward_backward(self, batch: Batch, divisor: Tensor) -> Tensor:
        """One micro-batch after another. `batch` is on the device."""
        self._is_updating = False
        loss = torch.zeros((), device=self.device.target)
        parts, compiled = list(batch.split(self.load.samples)), self._compiled
        for number, (tensors, weights) in enumerate(parts, start=1):
            with self.team.exchanging(self._spread, now=number == len(parts)), compiled.installed():
                losses = self._forward(compiled.model, compiled.loss, batch, tensors)[2]
                share = _weighted_sum(losses, weights) / divisor
                self.scaler.scale(share).backward()
            loss += share.detach()
        return loss

    def update(self) -> None:
        self._is_updating = True
        if self._clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self._is_updating = False

    def score(self, batch: Batch) -> Tensors:
        """Weighted sums of the loss and of each metric. Eager: a second compilation would not pay."""
        return self._within_memory(self._score, batch)

    @torch.no_grad()
    def _score(self, batch: Batch) -> Tensors:
        sums: Tensors = {}
        self.verdicts = []
        batch = self.device.upload(batch)
        for tensors, weights in batch.split(self.load.samples):
            prepared, outputs, losses = self._forward(self.model, self.task.loss, batch, tensors)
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
                # Half an update cannot be done again.
                if not is_out_of_memory(error) or self._is_updating:
                    raise
                lighter = self.load if self._free_memory() else self._lighter_load(len(batch))
                if lighter is None:
                    raise
                self.on_shortage(error)
                if self.team.size > 1:  # the others wait in a collective, and cannot be told
                    beside, then = (
                        (" beside the images", "without them") if lighter == self.load else ("", f"with {lighter}")
                    )
                    cause = f"memory ran out on rank {self.team.rank}, with {self.load}{beside}."
                    self.load = lighter
                    raise MemoryRanOut(cause, f"run the same command again: it goes on {then}.") from None
            # Only out here has the failed attempt let go of its tensors.
            self.optimizer.zero_grad()
            self.device.release_cache()
            if lighter != self.load:
                self._take_on(lighter)
                self._compiled = self._compile()

    def _free_memory(self) -> bool:
        """Gives up what only buys speed: the graphs first, since they hold the images' addresses."""
        if self.static_step and self.static_step.release("memory ran out"):
            return True
        held = stores_of(self.task.train_set, self.task.val_set)
        for store in held:
            store.free()
            self.has_freed_images = True
        return bool(held)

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

    def _compile(self) -> CompiledParts:
        ragged = (lengths := lengths_of(self.task.train_set)) is not None and bool(np.ptp(lengths))
        mode = self.device.plan.compile_mode.value if self._variant.compile else None
        return CompiledParts(self.task, self.model, self._spread, mode=mode, ragged=ragged)

    def _forward(
        self, model: nn.Module, loss: Callable[[Any, Tensors], Tensor], batch: Batch, tensors: Tensors
    ) -> tuple[Tensors, Any, Tensor]:
        """`tensors` are a part of `batch`."""
        prepared = self.task.prepare(batch.store.gather(tensors) if batch.store else tensors)
        prepared = {name: self.device.lay_out(tensor, self._variant) for name, tensor in prepared.items()}
        with self.device.autocast(self._variant):
            outputs = self.task.forward(model, prepared)
            return prepared, outputs, loss(outputs, prepared)


def _weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.shape[:1] != weights.shape:
        given = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        cause = f"a task's loss and metrics give one value a sample, not {given} for {len(weights)} samples."
        raise InputError(cause, 'pass reduction="none" to the loss, and take no mean.')
    values = values.float()
    return ((values.flatten(1).mean(1) if values.ndim > 1 else values) * weights).sum()
