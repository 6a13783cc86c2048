"""A model on its device with its optimizer: one training step, or one evaluation step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from kiln.data.loading.batch import Batch
from kiln.data.loading.source import lengths_of
from kiln.data.vision.dataset import stores_of
from kiln.errors import MemoryRanOut
from kiln.plan import MicroBatchConfig, Variant
from kiln.tasks import Task, Tensors
from kiln.trainer.confusion_matrix import predictions_of
from kiln.trainer.cuda_graph_step import CudaGraphStep
from kiln.trainer.device import Device
from kiln.trainer.failures import is_out_of_memory
from kiln.trainer.gradient_accumulation import accumulate, weighted_sum
from kiln.trainer.strategy import Strategy
from kiln.trainer.torch_compile import CompiledParts

Result = TypeVar("Result")


class Engine:
    micro_batch: MicroBatchConfig
    predictions: list[Tensor]
    """For the last evaluated batch, if the task is a classifier."""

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
        load: MicroBatchConfig | None = None,
        strategy: Strategy | None = None,
    ) -> None:
        self.task = task
        self.model = model
        self.device = device
        self.strategy = strategy or Strategy()
        self._variant = variant
        self._clip = clip
        self.on_out_of_memory: Callable[[Exception], None] = lambda error: None
        self.has_freed_images = False
        self._is_updating = False
        self._use_micro_batch(load or device.plan.load)
        self._wrapped = self.strategy.setup_model(model, device, variant, skips_parameters=task.skips_parameters)
        self._compiled = self._compile()
        fused = device.plan.fused_optimizer.value
        self.optimizer = task.build_optimizer(model, lr=lr, weight_decay=weight_decay, fused=fused)
        self.scaler = device.scaler(variant)
        # A task's own optimizer may give its parameter groups different learning rates.
        self._lr_scales = [group["lr"] / lr for group in self.optimizer.param_groups]
        self.graph_step = CudaGraphStep(self) if variant.cuda_graphs else None
        model.train()

    def step(self, batch: Batch, lr: float) -> Tensor:
        """Updates the weights, and returns the mean loss without waiting for the device.

        The batch's total weight is that of all ranks.
        """
        if not batch.total_weight:
            return torch.zeros((), device=self.device.target)
        rates = [lr * scale for scale in self._lr_scales]
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        return self.strategy.all_reduce_mean(self._retrying_on_oom(partial(self._step, rates), batch))

    def _step(self, rates: list[float], batch: Batch) -> Tensor:
        if self.graph_step:
            return self.graph_step(self.device.upload(batch), rates)
        loss = self.forward_backward(batch)
        self.optimizer_step()
        return loss

    def forward_backward(self, batch: Batch) -> Tensor:
        """Adds the batch's gradients."""
        # The ranks' gradients are averaged, not added. A tensor, to round as a graph does.
        divisor = torch.full((), batch.total_weight / self.strategy.world_size, device=self.device.target)
        return self.accumulate_gradients(self.device.upload(batch), divisor)

    def accumulate_gradients(self, batch: Batch, divisor: Tensor) -> Tensor:
        """One micro-batch after another. `batch` is on the device."""
        self._is_updating = False
        return accumulate(
            list(batch.split(self.micro_batch.samples)),
            lambda tensors: self._forward(self._compiled.model, self._compiled.loss, batch, tensors)[2],
            divisor=divisor,
            scaler=self.scaler,
            context=self._micro_batch_context,
        )

    @contextmanager
    def _micro_batch_context(self, is_last: bool) -> Iterator[None]:
        with self.strategy.gradient_sync(self._wrapped, now=is_last), self._compiled.installed():
            yield

    def optimizer_step(self) -> None:
        self._is_updating = True
        if self._clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self._is_updating = False

    def eval_step(self, batch: Batch) -> Tensors:
        """Weighted sums of the loss and of each metric. Eager: a second compilation would not pay."""
        return self._retrying_on_oom(self._eval_step, batch)

    @torch.no_grad()
    def _eval_step(self, batch: Batch) -> Tensors:
        sums: Tensors = {}
        self.predictions = []
        batch = self.device.upload(batch)
        for tensors, weights in batch.split(self.micro_batch.samples):
            prepared, outputs, losses = self._forward(self.model, self.task.loss, batch, tensors)
            for name, values in ({"loss": losses} | self.task.metrics(outputs, prepared)).items():
                sums[name] = sums.get(name, 0) + weighted_sum(values, weights).double()
            if "accuracy" in sums and (scored := self.task.class_scores(outputs, prepared)):
                self.predictions.append(predictions_of(*scored))
        return sums

    def _retrying_on_oom(self, work: Callable[[Batch], Result], batch: Batch) -> Result:
        while True:
            try:
                return work(batch)
            except (RuntimeError, MemoryError) as error:
                # A partly applied update cannot be retried.
                if not is_out_of_memory(error) or self._is_updating:
                    raise
                smaller = self.micro_batch if self._free_memory() else self._smaller_micro_batch(len(batch))
                if smaller is None:
                    raise
                self.on_out_of_memory(error)
                if self.strategy.world_size > 1:  # the others wait in a collective, and cannot be told
                    beside, then = (
                        (" and the images on the device", "without them")
                        if smaller == self.micro_batch
                        else ("", f"with {smaller}")
                    )
                    cause = f"memory ran out on rank {self.strategy.rank}, with {self.micro_batch}{beside}."
                    self.micro_batch = smaller
                    raise MemoryRanOut(cause, f"run the same command again: it resumes {then}.") from None
            # The failed attempt's tensors are released only outside the except block.
            self.optimizer.zero_grad()
            self.device.release_cache()
            if smaller != self.micro_batch:
                self._use_micro_batch(smaller)
                self._compiled = self._compile()

    def _free_memory(self) -> bool:
        """Gives up what only buys speed: the graphs first, since they hold the images' addresses."""
        if self.graph_step and self.graph_step.release("memory ran out"):
            return True
        held = stores_of(self.task.train_set, self.task.val_set)
        for store in held:
            store.free()
            self.has_freed_images = True
        return bool(held)

    def _smaller_micro_batch(self, samples: int) -> MicroBatchConfig | None:
        at_once = min(samples, self.micro_batch.samples)
        if at_once > 1:
            return MicroBatchConfig(-(-at_once // 2), self.micro_batch.checkpointing)
        may_checkpoint = not self.micro_batch.checkpointing and self.device.plan.gradient_checkpointing.is_open
        return MicroBatchConfig(1, checkpointing=True) if may_checkpoint else None

    def _use_micro_batch(self, load: MicroBatchConfig) -> None:
        self.micro_batch = load
        if load.checkpointing:
            self.task.checkpoint_gradients(self.model)

    def _compile(self) -> CompiledParts:
        ragged = (lengths := lengths_of(self.task.train_set)) is not None and bool(np.ptp(lengths))
        mode = self.device.plan.compile_mode.value if self._variant.compile else None
        return CompiledParts(self.task, self.model, self._wrapped, mode=mode, ragged=ragged)

    def _forward(
        self, model: nn.Module, loss: Callable[[Any, Tensors], Tensor], batch: Batch, tensors: Tensors
    ) -> tuple[Tensors, Any, Tensor]:
        """`tensors` are a part of `batch`."""
        prepared = self.task.prepare(batch.store.gather(tensors) if batch.store else tensors)
        prepared = {name: self.device.to_memory_format(tensor, self._variant) for name, tensor in prepared.items()}
        with self.device.autocast(self._variant):
            outputs = self.task.forward(model, prepared)
            return prepared, outputs, loss(outputs, prepared)
