"""Evaluates a model on a dataset, each sample once."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any

from kiln.data.loading.batch import Batch
from kiln.data.loading.loader import Loader
from kiln.data.loading.sampler import sequential_batches, shard_for_rank
from kiln.data.loading.source import lengths_of
from kiln.errors import InputError
from kiln.tasks import Tensors
from kiln.tasks.task import source_of
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation.baseline import MAJORITY_CLASS, majority_class
from kiln.trainer.evaluation.confusion_matrix import ConfusionMatrix
from kiln.trainer.evaluation.set_metrics import SetMetrics
from kiln.utils.phases import phase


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
    to_read, shards = tee(shard_for_rank(draws, strategy.rank, strategy.world_size) for draws in steps)
    sums: Tensors = {}
    weight, samples = 0.0, 0
    set_metrics, confusion = SetMetrics(task.build_metrics(), engine.device.target), ConfusionMatrix()
    strategy.broadcast_buffers(engine.model)
    engine.model.eval()
    total = len(range(0, len(source), batch_size)[batches])
    with phase("evaluating", "batches", total) as evaluating, closing(loader.batches(source, to_read)) as loaded:
        for batch, draws in zip(loaded, shards, strict=True):
            before_batch(batch)
            found = engine.eval_step(batch, for_metrics=bool(set_metrics))
            sums |= {name: sums.get(name, 0) + value for name, value in found.sums.items()}
            for inputs in found.metric_inputs:
                set_metrics.update(inputs)
            confusion.add(draws.indexes if batch.is_real is None else draws.indexes[batch.is_real], found.predictions)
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
