"""The data loader. It prefetches batches on threads, which need no shared memory, or in processes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from kiln.data.loading.batch import Batch, BatchSource, Mapper, collate, map_here
from kiln.data.loading.datasets import DatasetSource
from kiln.data.loading.sampler import BatchIndexes, SampleIndex
from kiln.data.loading.source import Sample, Source
from kiln.data.loading.worker_processes import read_in_processes
from kiln.data.loading.worker_trial import WorkerTrial

_LARGEST_CHUNK = 16
"""Closing waits for the chunks that are being read."""
_STORED_BATCHES_AT_ONCE = 16
_BATCHES_AT_ONCE = 2
"""Workers continue with the next batch while one is stacked and pinned."""


def read_batch(source: Source | BatchSource, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
    return _with_store(source, _read(source, sampled, mapper))


def read_sample(source: Source, sample_index: SampleIndex) -> Sample:
    sample = source.load(sample_index.index, sample_index.rng())
    return replace(sample, weight=0) if sample_index.padding else sample


def _read(source: Source | BatchSource, sampled: BatchIndexes, mapper: Mapper = map_here) -> Batch:
    if isinstance(source, BatchSource):
        return source.load_batch(sampled, mapper)
    return collate(mapper(partial(read_sample, source), list(sampled)))


def _with_store(source: Source | BatchSource, batch: Batch) -> Batch:
    """Attaches the device store here, since a worker process cannot pickle it."""
    return replace(batch, store=source.store) if isinstance(source, BatchSource) and batch.new_samples else batch


def _is_on_device(source: Source | BatchSource) -> bool:
    return isinstance(source, BatchSource) and source.store is not None and source.store.is_full


class Loader:
    """Its threads last for the whole run, and serve training and validation."""

    def __init__(
        self,
        *,
        workers: int,
        prefetch: int,
        processes: bool = False,
        piped: bool = True,
        stage: Callable[[Batch], Batch] = lambda batch: batch,
    ) -> None:
        self._workers = workers
        self._prefetch = prefetch
        self._processes, self._piped = processes, piped
        self._stage = stage
        self._worker_pool = ThreadPoolExecutor(max(1, workers), "kiln-reader")
        self._collator = ThreadPoolExecutor(_BATCHES_AT_ONCE, "kiln-collator")

    def batches(
        self, source: Source | BatchSource, steps: Iterable[BatchIndexes], trial: WorkerTrial | None = None
    ) -> Generator[Batch, None, None]:
        """With a `trial`, processes take over from threads if they measure faster. The batches are the same."""
        queue, is_on_device = _Steps(steps), partial(_is_on_device, source)
        if self._workers and trial:
            coming = queue.until(lambda: trial.wants_processes or is_on_device())
            yield from trial.time_threads(self._on_threads(source, coming))
            coming = queue.until(lambda: not trial.wants_processes or is_on_device())
            yield from trial.time_processes(self._in_processes(source, coming))
        forks = self._processes or isinstance(source, DatasetSource) or (trial and trial.wants_processes)
        on_workers = self._in_processes if self._workers and forks else self._on_threads
        while queue.has_more:
            yield from on_workers(source, queue.until(is_on_device))
            # On-device batches need no worker. Build several at once, since each step evicts the CPU's caches.
            stored = islice(queue.until(lambda: not is_on_device()), _STORED_BATCHES_AT_ONCE)
            yield from [self._stage(read_batch(source, sampled)) for sampled in stored]

    def close(self) -> None:
        self._worker_pool.shutdown(cancel_futures=True)
        self._collator.shutdown(cancel_futures=True)

    def _on_threads(self, source: Source | BatchSource, steps: Iterable[BatchIndexes]) -> Generator[Batch, None, None]:
        def read(sampled: BatchIndexes) -> Batch:
            return self._stage(read_batch(source, sampled, self._map))

        if self._workers:
            yield from _ahead((self._collator.submit(read, sampled) for sampled in steps), by=self._prefetch)
        else:
            yield from (self._stage(read_batch(source, sampled)) for sampled in steps)

    def _in_processes(
        self, source: Source | BatchSource, steps: Iterator[BatchIndexes]
    ) -> Generator[Batch, None, None]:
        if (first := next(steps, None)) is None:
            return
        read, coming = partial(_read, source), chain([first], steps)
        batches = read_in_processes(read, coming, workers=self._workers, prefetch=self._prefetch, piped=self._piped)
        with closing(batches):
            staged = (self._collator.submit(self._stage, _with_store(source, batch)) for batch in batches)
            yield from _ahead(staged, by=1)

    def _map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        # All workers share each batch, so the first arrives early and memory does not grow with the worker count.
        size = max(1, min(_LARGEST_CHUNK, -(-len(items) // self._workers)))
        chunks: list[Future[list[Any]]] = [
            self._worker_pool.submit(map_here, work, items[at : at + size]) for at in range(0, len(items), size)
        ]
        return [result for chunk in chunks for result in chunk.result()]


class _Steps:
    """A queue of steps that lets the loader switch between threads and processes mid-run."""

    def __init__(self, steps: Iterable[BatchIndexes]) -> None:
        self._steps = iter(steps)
        self._next = next(self._steps, None)

    @property
    def has_more(self) -> bool:
        return self._next is not None

    def until(self, is_over: Callable[[], bool]) -> Iterator[BatchIndexes]:
        while (sampled := self._next) is not None and not is_over():
            self._next = next(self._steps, None)
            yield sampled


def _ahead(coming: Iterable[Future[Batch]], *, by: int) -> Iterator[Batch]:
    ahead: deque[Future[Batch]] = deque()
    for future in coming:
        ahead.append(future)
        if len(ahead) > by:
            yield ahead.popleft().result()
    while ahead:
        yield ahead.popleft().result()
