"""A model on its device with its optimiser: one training step, or the scores of one batch."""

from typing import Any

import torch
from torch import Tensor, nn

from kiln.data.batch import Batch
from kiln.engine.device import Device
from kiln.plan import Variant
from kiln.tasks import Task, Tensors


class Learner:
    def __init__(
        self, task: Task, model: nn.Module, device: Device, variant: Variant, *, lr: float, weight_decay: float
    ) -> None:
        self.task = task
        self.model = model
        self.device = device
        self._variant = variant
        self._micro_batch_size = device.plan.micro_batch_size.value
        self._training_model = device.place(model, variant)
        fused = device.plan.fused_optimizer.value
        self.optimizer = task.build_optimizer(model, lr=lr, weight_decay=weight_decay, fused=fused)
        self.scaler = device.scaler(variant)
        # A task's own optimiser may give its groups different rates.
        self._lr_shares = [group["lr"] / lr for group in self.optimizer.param_groups]
        model.train()

    def step(self, batch: Batch, lr: float) -> Tensor:
        """Updates the weights, and returns the mean loss without waiting for the device."""
        loss = torch.zeros((), device=self.device.target)
        if not batch.total_weight:
            return loss
        for tensors, weights in self.device.upload(batch).split(self._micro_batch_size):
            _, _, losses = self._forward(self._training_model, tensors)
            share = _weighted_sum(losses, weights) / batch.total_weight
            self.scaler.scale(share).backward()
            loss += share.detach()
        for group, lr_share in zip(self.optimizer.param_groups, self._lr_shares, strict=True):
            group["lr"] = lr * lr_share
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss

    @torch.no_grad()
    def score(self, batch: Batch) -> Tensors:
        """Weighted sums of the loss and of each metric. Eager: a second compilation would not pay."""
        sums: Tensors = {}
        for tensors, weights in self.device.upload(batch).split(self._micro_batch_size):
            prepared, outputs, losses = self._forward(self.model, tensors)
            for name, values in ({"loss": losses} | self.task.metrics(outputs, prepared)).items():
                sums[name] = sums.get(name, 0) + _weighted_sum(values, weights).double()
        return sums

    def _forward(self, model: nn.Module, tensors: Tensors) -> tuple[Tensors, Any, Tensor]:
        prepared = self.task.prepare(tensors)
        prepared = {name: self.device.lay_out(tensor, self._variant) for name, tensor in prepared.items()}
        with self.device.autocast(self._variant):
            outputs = self.task.forward(model, prepared)
            return prepared, outputs, self.task.loss(outputs, prepared)


def _weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    if values.shape != weights.shape:
        raise ValueError(f"a task's loss and metrics give one value a sample, not the shape {tuple(values.shape)}")
    return (values.float() * weights).sum()
