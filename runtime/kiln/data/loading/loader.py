"""Reads batches ahead: on threads, which need no shared memory, or in processes."""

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
"""Workers go on with the next batch while one is stacked and pinned."""


def read_batch(source: Source | BatchSource, draws: BatchIndexes, mapper: Mapper = map_here) -> Batch:
    return _with_store(source, _read(source, draws, mapper))


def read_sample(source: Source, draw: SampleIndex) -> Sample:
    sample = source.load(draw.index, draw.rng())
    return replace(sample, weight=0) if draw.padding else sample


def _read(source: Source | BatchSource, draws: BatchIndexes, mapper: Mapper = map_here) -> Batch:
    if isinstance(source, BatchSource):
        return source.load_batch(draws, mapper)
    return collate(mapper(partial(read_sample, source), list(draws)))


def _with_store(source: Source | BatchSource, batch: Batch) -> Batch:
    """A worker process cannot send the store along."""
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
        self._readers = ThreadPoolExecutor(max(1, workers), "kiln-reader")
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
            # These need no worker. They are made many at a time, since each step empties the CPU's caches.
            stored = islice(queue.until(lambda: not is_on_device()), _STORED_BATCHES_AT_ONCE)
            yield from [self._stage(read_batch(source, draws)) for draws in stored]

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._collator.shutdown(cancel_futures=True)

    def _on_threads(self, source: Source | BatchSource, steps: Iterable[BatchIndexes]) -> Generator[Batch, None, None]:
        def read(draws: BatchIndexes) -> Batch:
            return self._stage(read_batch(source, draws, self._map))

        if self._workers:
            yield from _ahead((self._collator.submit(read, draws) for draws in steps), by=self._prefetch)
        else:
            yield from (self._stage(read_batch(source, draws)) for draws in steps)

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
        # All workers share each batch, so the first comes soon and memory does not grow with their number.
        size = max(1, min(_LARGEST_CHUNK, -(-len(items) // self._workers)))
        chunks: list[Future[list[Any]]] = [
            self._readers.submit(map_here, work, items[at : at + size]) for at in range(0, len(items), size)
        ]
        return [result for chunk in chunks for result in chunk.result()]


class _Steps:
    """Hands the steps to one kind of worker after another."""

    def __init__(self, steps: Iterable[BatchIndexes]) -> None:
        self._steps = iter(steps)
        self._next = next(self._steps, None)

    @property
    def has_more(self) -> bool:
        return self._next is not None

    def until(self, is_over: Callable[[], bool]) -> Iterator[BatchIndexes]:
        while (draws := self._next) is not None and not is_over():
            self._next = next(self._steps, None)
            yield draws


def _ahead(coming: Iterable[Future[Batch]], *, by: int) -> Iterator[Batch]:
    ahead: deque[Future[Batch]] = deque()
    for future in coming:
        ahead.append(future)
        if len(ahead) > by:
            yield ahead.popleft().result()
    while ahead:
        yield ahead.popleft().result()
