"""A model on its device with its optimizer: one training step, or one evaluation step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from kiln.checkpoints.state import reshard
from kiln.data.loading.batch import Batch, MicroBatch, map_tensors
from kiln.data.loading.source import lengths_of
from kiln.data.vision.dataset import stores_of
from kiln.errors import InputError, MemoryRanOut
from kiln.plan import MicroBatchConfig, Variant
from kiln.tasks import Task, Tensors
from kiln.tasks.optimizers import make_optimizer
from kiln.tasks.task import overrides
from kiln.trainer.cuda_graph_step import CudaGraphStep
from kiln.trainer.device import Device
from kiln.trainer.ema import WeightAverage
from kiln.trainer.evaluation.confusion_matrix import predictions_of
from kiln.trainer.failures import is_out_of_memory
from kiln.trainer.gradient_accumulation import accumulate, weighted_sum
from kiln.trainer.strategy import Strategy
from kiln.trainer.task_scheduler import TaskScheduler
from kiln.trainer.torch_compile import CompiledParts

Result = TypeVar("Result")


@dataclass
class EvalOutputs:
    """Of one batch's real samples. All is on the device, and nothing has waited for it."""

    sums: Tensors = field(default_factory=dict)
    """The weighted sums of the loss and of each per-sample metric."""
    metric_inputs: list[tuple[Any, ...]] = field(default_factory=list)
    predictions: list[Tensor] = field(default_factory=list)
    """For a classifier's confusion matrix."""


class Engine:
    micro_batch: MicroBatchConfig
    scheduler: TaskScheduler | None = None
    ema: WeightAverage | None = None

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        device: Device,
        variant: Variant,
        *,
        lr: float,
        weight_decay: float = 0,
        max_grad_norm: float = 0,
        optimizer: str = "adamw",
        load: MicroBatchConfig | None = None,
        strategy: Strategy | None = None,
    ) -> None:
        self.task = task
        self.model = model
        self.device = device
        self.strategy = strategy or Strategy()
        self._variant = variant
        self._max_grad_norm = max_grad_norm
        self.few_shapes = device.target.type == "cuda" or variant.compile or variant.cuda_graphs
        """Whether packed micro-batches are padded to one of a few sizes."""
        self.on_out_of_memory: Callable[[Exception], None] = lambda error: None
        self.has_freed_images = False
        self._is_updating = False
        self._loss_may_be_mean = overrides(task, "loss_weights")
        self._use_micro_batch(load or device.plan.load)
        self._wrapped = self.strategy.setup_model(model, device, variant, skips_parameters=task.skips_parameters)
        self._compiled = self._compile()
        fused = device.plan.fused_optimizer.value
        build = task.build_optimizer if optimizer == "adamw" else partial(make_optimizer, optimizer)
        self.optimizer = build(model, lr=lr, weight_decay=weight_decay, fused=fused)
        self.scaler = device.scaler(variant)
        # A task's own optimizer may give its parameter groups different learning rates.
        self._lr_scales = [group["lr"] / lr for group in self.optimizer.param_groups]
        self.graph_step = CudaGraphStep(self) if variant.cuda_graphs else None
        model.train()

    def step(self, batch: Batch, lr: float) -> Tensor:
        """Updates the weights, and returns the mean loss without waiting for the device.

        The batch's total weight is that of all ranks. A task's own scheduler overrides `lr`.
        """
        if not self.scheduler:
            for group, scale in zip(self.optimizer.param_groups, self._lr_scales, strict=True):
                group["lr"] = lr * scale
        if batch.total_weight:
            loss = self.strategy.all_reduce_mean(self._retrying_on_oom(self._step, batch))
        else:
            loss = torch.zeros((), device=self.device.target)
        if self.scheduler:
            self.scheduler.step()
        if self.ema:
            self.ema.update()
        return loss

    def _step(self, batch: Batch) -> Tensor:
        drops_padding = self._loss_may_be_mean and batch.has_weight is not None  # which no graph could replay
        if self.graph_step and not drops_padding:
            return self.graph_step(self._uploaded(batch), [group["lr"] for group in self.optimizer.param_groups])
        loss = self.forward_backward(batch)
        self.optimizer_step()
        return loss

    def forward_backward(self, batch: Batch) -> Tensor:
        """Adds the batch's gradients."""
        # The ranks' gradients are averaged, not added. A tensor, to round as a graph does.
        divisor = torch.full((), batch.total_weight / self.strategy.world_size, device=self.device.target)
        return self.accumulate_gradients(self._uploaded(batch), divisor)

    def _uploaded(self, batch: Batch) -> Batch:
        most, agree = self.micro_batch.samples, self.strategy.common_micro_batches
        return self.device.upload(batch.laid_out(most, few_shapes=self.few_shapes, agree=agree))

    def accumulate_gradients(self, batch: Batch, divisor: Tensor) -> Tensor:
        """One micro-batch after another. `batch` is on the device."""
        self._is_updating = False
        return accumulate(
            list((batch.split_for_mean if self._loss_may_be_mean else batch.split)(self.micro_batch.samples)),
            partial(self._summed_loss, batch),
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
        if self._max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self._max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self._is_updating = False

    def eval_step(self, batch: Batch, *, for_metrics: bool = False) -> EvalOutputs:
        """Eager: a second compilation would not pay. With `for_metrics`, it asks the task for `metric_inputs`."""
        return self._retrying_on_oom(partial(self._eval_step, for_metrics=for_metrics), batch)

    @torch.no_grad()
    def _eval_step(self, batch: Batch, *, for_metrics: bool) -> EvalOutputs:
        task, found = self.task, EvalOutputs()
        batch = self._uploaded(batch)
        for part in batch.split_for_evaluation(self.micro_batch.samples):
            prepared = self._prepared(batch, part)
            with self.device.autocast(self._variant):
                loss, outputs = _as_tuple("eval_step", "loss, outputs", task.eval_step(self.model, prepared), 2)
            if not part.is_real:
                continue
            per_sample = ({} if loss is None else {"loss": loss}) | task.metrics(outputs, prepared)
            for name, values in per_sample.items():
                total = weighted_sum(values, part.weights, may_be_mean=name == "loss" and self._loss_may_be_mean)
                found.sums[name] = found.sums.get(name, 0) + total.double()
            if for_metrics:
                found.metric_inputs.append(
                    _as_tuple("metric_inputs", "preds, target", task.metric_inputs(outputs, prepared))
                )
            if "accuracy" in per_sample and (scored := task.class_scores(outputs, prepared)):
                found.predictions.append(predictions_of(*scored))
        return found

    def sample_answers(self) -> dict[str, str]:
        """Every rank calls it."""
        if not overrides(self.task, "sample_answers"):
            return {}
        self.model.eval()
        with torch.no_grad(), self.device.autocast(self._variant):
            answers = self.task.sample_answers(self.model)
        reshard(self.model.train())
        return answers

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

    def _summed_loss(self, batch: Batch, part: MicroBatch) -> Tensor:
        prepared = self._prepared(batch, part)
        with self.device.autocast(self._variant):
            loss = self._compiled.loss(self.task.forward(self._compiled.model, prepared), prepared)
        return weighted_sum(loss, part.weights, may_be_mean=self._loss_may_be_mean)

    def _prepared(self, batch: Batch, part: MicroBatch) -> Tensors:
        prepared = self.task.prepare(batch.store.gather(part.tensors) if batch.store else part.tensors)
        return map_tensors(lambda tensor: self.device.to_memory_format(tensor, self._variant), prepared)


def _as_tuple(method: str, wanted: str, returned: Any, length: int | None = None) -> tuple[Any, ...]:
    if not isinstance(returned, tuple) or len(returned) != (length or len(returned)):
        raise InputError(f"the task's {method} returned a {type(returned).__name__}.", f"return a tuple: {wanted}")
    return returned
