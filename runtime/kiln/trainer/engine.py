"""A model on its device with its optimizer: one training step, and one evaluation step."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kiln.checkpoints.store import copy_into, on_cpu, reshard, saved_tensors
from kiln.data.batch import Batch, MicroBatch, map_tensors
from kiln.data.sampler import lengths_of
from kiln.data.vision.dataset import stores_of
from kiln.errors import InputError, MemoryRanOut
from kiln.plan import MicroBatchConfig, Variant
from kiln.tasks import Task, Tensors
from kiln.tasks.task import make_optimizer, overrides, protect_buffers
from kiln.trainer.cuda_graphs import CudaGraphStep
from kiln.trainer.device import Device, is_out_of_memory, masks_of
from kiln.trainer.distributed import Strategy
from kiln.trainer.torch_compile import CompiledParts

_WORST = 24

Result = TypeVar("Result")


def accumulate(
    micro_batches: list[MicroBatch],
    summed_loss: Callable[[MicroBatch], Tensor],
    *,
    divisor: Tensor,
    scaler: torch.amp.GradScaler,
    context: Callable[[bool], AbstractContextManager[None]],
) -> Tensor:
    """Returns the loss. `context` wraps each pass, and is told whether it is the last, in which DDP synchronizes."""
    total = torch.zeros((), device=divisor.device)
    for number, micro_batch in enumerate(micro_batches, start=1):
        with context(number == len(micro_batches)):
            loss = summed_loss(micro_batch) / divisor
            scaler.scale(loss).backward()
        total += loss.detach()
    return total


def weighted_sum(values: Tensor, weights: Tensor, *, may_be_mean: bool = False) -> Tensor:
    """With `may_be_mean`, a scalar is taken as the mean under these weights."""
    if may_be_mean and isinstance(values, Tensor) and not values.ndim:
        return torch.where((total := weights.sum()) > 0, values.float(), 0) * total  # a mean over no tokens is NaN
    if not isinstance(values, Tensor) or values.shape[:1] != weights.shape:
        given = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        cause = f"a task's loss and metrics must give one value per sample, not {given} for {len(weights)} samples."
        fix = 'pass reduction="none" to the loss, and take no mean. For a scalar loss, define loss_weights: it returns '
        fix += "1 for a mean over samples. For a metric over the whole set, define build_metrics."
        raise InputError(cause, fix)
    values = values.float()
    return ((values.flatten(1).mean(1) if values.ndim > 1 else values) * weights).sum()


class WeightAverage:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay = model, decay
        self._updates, self._is_applied = 0, False
        masks = masks_of(model)
        self._live = {
            name: tensor
            for name, tensor in saved_tensors(model, frozen=False).items()
            if tensor.is_floating_point() and name not in masks
        }
        self._averages = {name: tensor.detach().clone() for name, tensor in self._live.items()}
        # FSDP shards the parameters and not the buffers, and one kernel cannot take both kinds.
        self._groups: dict[type, tuple[list[Tensor], list[Tensor]]] = {}
        for name, average in self._averages.items():
            averages, live = self._groups.setdefault(type(average), ([], []))
            averages.append(average)
            live.append(self._live[name])
        self.bytes = sum(tensor.numel() * tensor.element_size() for tensor in self._live.values())

    def update(self) -> None:
        self._updates += 1
        decay = min(self._decay, (1 + self._updates) / (10 + self._updates))  # or a short run would stay at its start
        for averages, live in self._groups.values():
            get_ema_multi_avg_fn(decay)(averages, live, None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """In here, the model has the average as its weights."""
        self._set_applied(True)
        try:
            yield
        finally:
            self._set_applied(False)

    def apply_permanently(self) -> None:
        self._set_applied(True)

    def state_dict(self) -> dict[str, Tensor]:
        """Also gives the model its own weights back, since a stop during validation saves them. All ranks call it."""
        self._set_applied(False)
        return {name: on_cpu(_whole(tensor)) for name, tensor in self._averages.items()}

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor], steps: int) -> None:
        """A weight that was not averaged before starts from its present value."""
        self._updates = steps
        for name, average in self._averages.items():
            if name in saved:
                copy_into(average, saved[name])
            else:
                average.copy_(self._live[name])

    @torch.no_grad()
    def _set_applied(self, applied: bool) -> None:
        if applied == self._is_applied:
            return
        self._is_applied = applied
        reshard(self._model)
        for name, tensor in self._live.items():  # in place, since CUDA graphs hold the addresses
            own = tensor.detach().clone()
            tensor.copy_(self._averages[name])
            self._averages[name].copy_(own)


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class TaskScheduler:
    def __init__(self, scheduler: LRScheduler, optimizer: Optimizer) -> None:
        self._scheduler, self._optimizer = scheduler, optimizer
        self._first_rates = [group["lr"] for group in optimizer.param_groups]
        self.follows_metric = isinstance(scheduler, ReduceLROnPlateau)

    @classmethod
    def of(cls, task: Task, optimizer: Optimizer, steps: int) -> "TaskScheduler | None":
        scheduler = task.build_scheduler(optimizer, steps) if overrides(task, "build_scheduler") else None
        if scheduler is not None and not isinstance(scheduler, LRScheduler):
            cause = f"the task's build_scheduler returned a {type(scheduler).__name__}."
            raise InputError(cause, "return one from torch.optim.lr_scheduler, or from transformers.get_scheduler.")
        return None if scheduler is None else cls(scheduler, optimizer)

    @property
    def lr(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def step(self, count: int = 1) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # fp16 skips optimizer steps
            for _ in range(0 if self.follows_metric else count):
                self._scheduler.step()

    def validated(self, metrics: dict[str, float], goal: tuple[str, str]) -> None:
        if not isinstance(scheduler := self._scheduler, ReduceLROnPlateau):
            return
        if scheduler.mode != goal[0] and (scheduler.mode == "max" or "loss" not in metrics):
            cause = f"ReduceLROnPlateau has the mode {scheduler.mode!r}, and the goal is the {goal[0]} of {goal[1]}."
            raise InputError(cause, f"pass it mode={goal[0]!r}.")
        scheduler.step(metrics[goal[1] if scheduler.mode == goal[0] else "loss"])

    def state_dict(self) -> dict[str, Any]:
        if not self.follows_metric:
            return {}
        rates = [
            (group["lr"], first) for group, first in zip(self._optimizer.param_groups, self._first_rates, strict=True)
        ]
        return {"scheduler": self._scheduler.state_dict(), "rates": rates}

    def restore(self, state: dict[str, Any] | None, steps: int) -> None:
        """Stepping a new scheduler needs no pickled functions, and fits it to a run that has been extended."""
        if self.follows_metric and state:
            self._scheduler.load_state_dict(state["scheduler"])
            for group, (rate, first) in zip(self._optimizer.param_groups, state["rates"], strict=False):
                group["lr"] = rate if group["lr"] == first else group["lr"] * rate / first  # --lr may have changed
        self.step(steps)


def predictions_of(scores: Tensor, labels: Tensor) -> Tensor:
    """A row for each sample: its label, the prediction and the confidence in that. Nothing waits for the device."""
    confidence, predicted = scores.float().softmax(1).max(1)
    return torch.stack([labels.double(), predicted.double(), confidence.double()], 1)


class ConfusionMatrix:
    def __init__(self) -> None:
        self._rows: list[Tensor] = []
        self._indexes: list[int] = []

    def add(self, indexes: np.ndarray, rows: list[Tensor]) -> None:
        if sum(map(len, rows)) == len(indexes):
            self._rows += rows
            self._indexes += indexes.tolist()

    def of_all_ranks(self, strategy: Strategy) -> dict[str, Any] | None:
        """The confusion matrix's cells that are not empty, and the most confident mistakes."""
        rows = torch.cat(self._rows).cpu().numpy() if self._rows else np.zeros((0, 3))
        counted = rows[:, 0] >= 0
        rows, indexes = rows[counted], np.array(self._indexes, int)[counted]
        pairs = Counter(map(tuple, rows[:, :2].astype(int).tolist()))
        wrong = np.flatnonzero(rows[:, 0] != rows[:, 1])
        worst = [
            {"index": int(indexes[at]), "label": int(label), "predicted": int(predicted), "confidence": confidence}
            for at in wrong[np.argsort(-rows[wrong, 2], kind="stable")[:_WORST]]
            for label, predicted, confidence in [rows[at].tolist()]
        ]
        gathered = strategy.all_gather((pairs, worst))
        pairs = sum((own for own, _ in gathered), Counter())
        worst = sorted((each for _, own in gathered for each in own), key=lambda each: -each["confidence"])
        cells = [[*pair, count] for pair, count in sorted(pairs.items())]
        return {"confusion": cells, "worst": worst[:_WORST]} if cells else None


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
        micro_batch: MicroBatchConfig | None = None,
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
        self._use_micro_batch(micro_batch or device.plan.micro_batch)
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
        may_checkpoint = not self.micro_batch.checkpointing and self.device.plan.gradient_checkpointing.is_auto
        return MicroBatchConfig(1, checkpointing=True) if may_checkpoint else None

    def _use_micro_batch(self, micro_batch: MicroBatchConfig) -> None:
        self.micro_batch = micro_batch
        if micro_batch.checkpointing:
            protect_buffers(self.model)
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
