"""`kiln.loader`: the data loader for a custom training loop."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from kiln.data.loading.datasets import DatasetSource
from kiln.data.loading.sampler import BatchIndexes, BatchSampler, sequential_batches, shard_for_rank
from kiln.data.loading.seeds import random_state_kept
from kiln.data.loading.worker_processes import read_in_processes
from kiln.plan import Plan
from kiln.plan.data_loading import fit_in_shared_memory
from kiln.system.machine.host import free_shm_bytes
from kiln.trainer.distributed import init_strategy


class TunedLoader:
    """A data loader that follows the plan, and yields batches on the device.

    Each pass is one epoch. Its order and random transforms depend only on `seed` and the epoch. Worker processes pass
    batches through shared memory if they fit, and through pipes if not. Under torchrun, `batch_size` is the global
    batch size, and a batch that does not divide evenly among the ranks repeats a sample.
    """

    def __init__(
        self,
        dataset: Any,
        plan: Plan,
        *,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        collate: Callable[[list[Any]], Any] = default_collate,
    ) -> None:
        self._source, self._plan, self._shuffle, self._collate = DatasetSource(dataset), plan, shuffle, collate
        self.order = BatchSampler(samples=len(dataset), batch_size=batch_size, seed=seed, lengths=self._source.lengths)
        self._epoch = 0

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def __iter__(self) -> Iterator[Any]:
        self._epoch += 1
        return self.from_position(self._epoch - 1, 0)

    def from_position(self, epoch: int, batch: int) -> Iterator[Any]:
        """Iterates over the rest of an epoch, without loading the skipped batches. Both numbers count from 0."""
        steps, workers, prefetch = self._steps(epoch, batch), self._plan.workers.value, self._plan.prefetch.value
        if (indexes := next(steps, None)) is None:
            return
        first = self._read(indexes)  # its size decides between shared memory and pipes
        yield self._to_device(first)
        if not workers:
            yield from map(self._to_device, map(self._read, steps))
            return
        choice = self._plan.shared_memory
        fits = fit_in_shared_memory(len(pickle.dumps(first)), workers, prefetch, free_shm_bytes())
        piped = not (fits if choice.is_open else choice.value)
        with closing(read_in_processes(self._read, steps, workers=workers, prefetch=prefetch, piped=piped)) as rest:
            yield from map(self._to_device, rest)

    def _steps(self, epoch: int, batch: int) -> Iterator[BatchIndexes]:
        strategy, order = init_strategy(), self.order
        if self._shuffle:
            steps = (order.batch_indexes(epoch * len(self) + step) for step in range(batch, len(self)))
        else:
            unshuffled = islice(sequential_batches(order.samples, order.batch_size), batch, None)
            steps = (replace(indexes, seed=order.seed, epoch=epoch) for indexes in unshuffled)
        return (shard_for_rank(indexes[~indexes.padding], strategy.rank, strategy.world_size) for indexes in steps)

    def _read(self, indexes: BatchIndexes) -> Any:
        with random_state_kept():
            return self._collate([self._source.item(sample.index, sample.rng()) for sample in indexes])

    def _to_device(self, batch: Any) -> Any:
        target, pin = torch.device(self._plan.device.value), self._plan.pin_memory.value

        def upload(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if pin else tensor).to(target, non_blocking=True)

        return (
            batch.to(target)
            if hasattr(batch, "to") and not torch.is_tensor(batch)
            else tree_map_only(Tensor, upload, batch)
        )


loader = TunedLoader
