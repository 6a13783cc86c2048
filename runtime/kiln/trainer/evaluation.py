"""Evaluates a model on a dataset, each sample once, and chooses the metric that selects the best weights."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice, tee
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kiln.console import phase
from kiln.data.batch import Batch
from kiln.data.loader import Loader
from kiln.data.sampler import lengths_of, sequential_batches, shard_for_rank
from kiln.errors import InputError
from kiln.observe.events import Stream, Warned
from kiln.observe.terminal import MAJORITY_CLASS, majority_class
from kiln.plan import MicroBatchConfig, Plan
from kiln.settings import Settings
from kiln.tasks import Task, Tensors
from kiln.tasks.models.layers import first_line
from kiln.tasks.objectives import metric_name
from kiln.tasks.task import source_of
from kiln.trainer.device import Device, is_from_cuda
from kiln.trainer.distributed import Strategy
from kiln.trainer.engine import ConfusionMatrix, Engine
from kiln.trainer.trials import preserve_state

_HALF = (torch.float16, torch.bfloat16)

_LOWER = re.compile(r"(.+_)?(loss|error|mae|r?mse|perplexity|wer|cer)")
_HIGHER = re.compile(
    r"(.+_)?(acc|accuracy|f1|precision|recall|auc|pearson|spearman|r2|m?iou|dice|bleu|rouge\w*|map|margin)"
)

_SAMPLES_AT_ONCE = 8


class SetMetrics:
    def __init__(self, metrics: Any, device: torch.device) -> None:
        if not hasattr(metrics, "items") or not all(callable(metric) for _, metric in metrics.items()):
            fix = 'return a dict, such as {"f1": torchmetrics.F1Score("binary")}.'
            raise InputError(f"the task's build_metrics returned {str(metrics)[:100]}.", fix)
        self._metrics, self._device = dict(metrics.items()), device
        self._objects = {name: each for name, each in self._metrics.items() if hasattr(each, "compute")}
        for metric in self._objects.values():
            metric.to(device).reset()
            for part in _parts_of(metric):
                part.distributed_available_fn = lambda: False  # its own sync hangs if the ranks' batches differ
        self._inputs: list[tuple[Any, ...]] = []
        self._is_updated = False
        self.higher_is_better: dict[str, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def update(self, inputs: tuple[Any, ...]) -> None:
        if all(isinstance(each, Tensor) and not each.numel() for each in inputs):
            return  # as where a micro-batch has no labeled token; torchmetrics would fail
        inputs = tree_map_only(Tensor, lambda each: each.float() if each.dtype in _HALF else each, inputs)
        for metric in self._objects.values():
            metric.update(*inputs)
        self._is_updated = True
        if len(self._objects) < len(self._metrics):
            self._inputs.append(inputs)

    def compute(self, strategy: Strategy) -> dict[str, Any]:
        if not self:
            return {}
        if strategy.world_size > 1:
            self._merge_states(strategy)
        gathered = strategy.all_gather(tree_map_only(Tensor, Tensor.cpu, self._inputs))
        arguments = [_joined(parts) for parts in zip(*(inputs for own in gathered for inputs in own), strict=True)]
        results: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            value = _plain(metric.compute() if name in self._objects else metric(*arguments))
            for key, each in value.items() if isinstance(value, dict) else [(name, value)]:
                if key in results or key in self._metrics.keys() - {name}:
                    key = f"{name}_{key}"
                results[key] = each
                if isinstance(is_higher := getattr(metric, "higher_is_better", None), bool):
                    self.higher_is_better[key] = is_higher
        return strategy.all_gather(results, long_timeout=True)[0]  # all ranks must stop early together

    def _merge_states(self, strategy: Strategy) -> None:
        for part in (part for metric in self._objects.values() for part in _parts_of(metric)):
            own = tree_map_only(Tensor, Tensor.cpu, part.metric_state) if self._is_updated else None
            states = [
                tree_map_only(Tensor, lambda each: each.to(self._device), state)
                for state in strategy.all_gather(own)
                if state
            ]
            for name, reduce in part._reductions.items() if states else ():
                values = [state[name] for state in states]
                if isinstance(values[0], list):
                    setattr(part, name, [item for value in values for item in value])
                else:
                    setattr(part, name, reduce(torch.stack(values)) if reduce else torch.stack(values))
            part._update_count = max(1, part._update_count)


def _parts_of(metric: Any) -> list[Any]:
    """A wrapper holds other metrics."""
    return [module for module in metric.modules() if hasattr(module, "metric_state")]


def _joined(parts: tuple[Any, ...]) -> Any:
    """One array; or a list with an entry for each sample, if their shapes differ or they are no tensors."""
    if all(isinstance(part, Tensor) for part in parts) and len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate([np.atleast_1d(part.numpy()) for part in parts])
    return [tree_map_only(Tensor, Tensor.numpy, entry) for part in parts for entry in part]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


@dataclass(frozen=True)
class Evaluation:
    samples: int
    results: dict[str, Any]
    """The metrics, and what is no single number, such as the scores of each class."""
    confusion: dict[str, Any] | None
    higher_is_better: dict[str, bool]
    """For the metrics that say so."""

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for name, value in self.results.items() if isinstance(value, int | float)}


def evaluate(
    engine: Engine,
    dataset: Any,
    loader: Loader,
    *,
    batch_size: int,
    before_batch: Callable[[Batch], object] = lambda batch: None,
    batches: slice = slice(None),
) -> Evaluation:
    """Every rank calls it, and gets the result of all."""
    task, strategy = engine.task, engine.strategy
    source = source_of(task, dataset)
    steps = islice(sequential_batches(len(source), batch_size, lengths_of(source)), 0, batches.stop, batches.step)
    to_read, shards = tee(shard_for_rank(batch_indexes, strategy.rank, strategy.world_size) for batch_indexes in steps)
    sums: Tensors = {}
    weight, samples = 0.0, 0
    set_metrics, confusion = SetMetrics(task.build_metrics(), engine.device.target), ConfusionMatrix()
    strategy.broadcast_buffers(engine.model)
    engine.model.eval()
    total = len(range(0, len(source), batch_size)[batches])
    with phase("evaluating", "batches", total) as evaluating, closing(loader.batches(source, to_read)) as loaded:
        for batch, batch_indexes in zip(loaded, shards, strict=True):
            before_batch(batch)
            found = engine.eval_step(batch, for_metrics=bool(set_metrics))
            sums |= {name: sums.get(name, 0) + value for name, value in found.sums.items()}
            for inputs in found.metric_inputs:
                set_metrics.update(inputs)
            confusion.add(
                batch_indexes.indexes if batch.is_real is None else batch_indexes.indexes[batch.is_real],
                found.predictions,
            )
            weight, samples = weight + batch.total_weight, samples + batch.samples
            evaluating.done += 1
    engine.model.train()
    totals: Counter[str] = Counter()
    weights, counts, own_sums = zip(
        *strategy.all_gather((weight, samples, {name: total.item() for name, total in sums.items()})), strict=True
    )
    if not sum(counts):
        raise InputError("no validation sample could be read.", "see the warnings above for the causes.")
    for own in own_sums:
        totals.update(own)
    results: dict[str, Any] = {name: total / (sum(weights) or 1) for name, total in totals.items()}
    results |= set_metrics.compute(strategy)
    if matrix := confusion.of_all_ranks(strategy):
        results[MAJORITY_CLASS] = majority_class(matrix["confusion"], task.describe().get("classes", []))
    return Evaluation(sum(counts), results, matrix, set_metrics.higher_is_better)


def goal_of(task: Task, asked: str | None, evaluation: Evaluation) -> tuple[str, str]:
    """`asked` is --metric."""
    metrics = evaluation.metrics
    if asked:
        return _asked_goal(task, asked, evaluation)
    goal = task.goal or (("max", "accuracy") if "accuracy" in metrics else ("min", "loss"))
    if not isinstance(goal, tuple | list) or len(goal) != 2 or goal[0] not in ("max", "min") or goal[1] not in metrics:
        cause = (
            f"the task's goal cannot be {task.goal!r}."
            if task.goal
            else "the task has no loss and no goal to validate by."
        )
        raise InputError(cause, f'set goal = ("max", NAME) or ("min", NAME), with one of: {", ".join(metrics)}.')
    return goal[0], goal[1]


def _asked_goal(task: Task, asked: str, evaluation: Evaluation) -> tuple[str, str]:
    direction, _, name = asked.rpartition(":")
    if (name := name if name in evaluation.metrics else metric_name(name)) not in evaluation.metrics:
        raise InputError(f"there is no metric {name}.", f"set --metric to one of: {', '.join(evaluation.metrics)}.")
    if not direction and task.goal and task.goal[1] == name:
        direction = task.goal[0]
    if not direction and name in evaluation.higher_is_better:
        direction = "max" if evaluation.higher_is_better[name] else "min"
    if direction := direction or ("min" if _LOWER.fullmatch(name) else "max" if _HIGHER.fullmatch(name) else ""):
        return direction, name
    raise InputError(
        f"cannot tell whether a higher {name} is better.", f"use --metric max:{name} or --metric min:{name}."
    )


def score_of(metrics: dict[str, float], goal: tuple[str, str]) -> list[float]:
    """Higher is better. The loss breaks ties."""
    value = metrics[goal[1]] if goal[0] == "max" else -metrics[goal[1]]
    return [value if math.isfinite(value) else -1e308, -metrics.get("loss", 0)]


def wants_sanity_check(task: Task) -> bool:
    return bool(task.sanity_val_steps) and (task.val_set is not None or task.test_set is not None)


def check_before_planning(
    task: Task, model: nn.Module, plan: Plan, settings: Settings, batch_size: int, stream: Stream
) -> None:
    """The plan's trials may take minutes."""
    device, micro_batch = Device(plan), MicroBatchConfig(settings.micro_batch_size or _SAMPLES_AT_ONCE)
    variant = replace(plan.variant, channels_last=False, compile=False, cuda_graphs=False)
    with preserve_state(model, device):
        check_evaluation(
            Engine(task, model, device, variant, lr=1, micro_batch=micro_batch), settings, batch_size, stream
        )
    device.release_cache()


def check_evaluation(engine: Engine, settings: Settings, batch_size: int, stream: Stream) -> None:
    task = engine.task
    if task.val_set is not None and len(task.val_set):
        goal_of(task, settings.metric, _first_batches(engine, task.val_set, batch_size))
    try:
        if task.test_set is not None and len(task.test_set):
            _first_batches(engine, task.test_set, batch_size)
    except Exception as error:  # it often has no labels, and training does not need it
        if is_from_cuda(error):
            raise
        task.test_set = None
        engine.model.train()
        stream.emit(unscored_test_warning(error))


def unscored_test_warning(error: Exception) -> Warned:
    cause = f"the test set cannot be scored, and is left out: {getattr(error, 'cause', None) or first_line(error)}"
    return Warned(cause=cause, fix="give it labels like those of the validation set; kiln eval scores it later.")


def _first_batches(engine: Engine, dataset: Any, batch_size: int) -> Evaluation:
    try:
        with closing(Loader(workers=0, prefetch=0)) as loader, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # metrics warn about so few samples
            return evaluate(engine, dataset, loader, batch_size=batch_size, batches=slice(engine.task.sanity_val_steps))
    except Exception as error:
        note = "This is from a short evaluation before training. `sanity_val_steps = 0` on the task skips it."
        getattr(error, "add_note", lambda note: None)(note)
        raise
