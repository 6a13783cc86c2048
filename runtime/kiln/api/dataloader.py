"""The tuned loader, for a hand-written loop."""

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
    """Each pass is an epoch, whose order and random transforms follow from the seed. Batches come on the device."""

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
        """Reads nothing that comes before."""
        steps, workers, prefetch = self._steps(epoch, batch), self._plan.workers.value, self._plan.prefetch.value
        if (draws := next(steps, None)) is None:
            return
        first = self._read(draws)  # it tells how large they are
        yield self._uploaded(first)
        if not workers:
            yield from map(self._uploaded, map(self._read, steps))
            return
        choice = self._plan.shared_memory
        fits = fit_in_shared_memory(len(pickle.dumps(first)), workers, prefetch, free_shm_bytes())
        piped = not (fits if choice.is_open else choice.value)
        with closing(read_in_processes(self._read, steps, workers=workers, prefetch=prefetch, piped=piped)) as rest:
            yield from map(self._uploaded, rest)

    def _steps(self, epoch: int, batch: int) -> Iterator[BatchIndexes]:
        strategy, order = init_strategy(), self.order
        if self._shuffle:
            steps = (order.batch_indexes(epoch * len(self) + step) for step in range(batch, len(self)))
        else:
            unshuffled = islice(sequential_batches(order.samples, order.batch_size), batch, None)
            steps = (replace(draws, seed=order.seed, epoch=epoch) for draws in unshuffled)
        return (shard_for_rank(draws[~draws.padding], strategy.rank, strategy.world_size) for draws in steps)

    def _read(self, draws: BatchIndexes) -> Any:
        with random_state_kept():
            return self._collate([self._source.item(draw.index, draw.rng()) for draw in draws])

    def _uploaded(self, batch: Any) -> Any:
        target, pin = torch.device(self._plan.device.value), self._plan.pin_memory.value

        def upload(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if pin else tensor).to(target, non_blocking=True)

        return (
            batch.to(target)
            if hasattr(batch, "to") and not torch.is_tensor(batch)
            else tree_map_only(Tensor, upload, batch)
        )


loader = TunedLoader
