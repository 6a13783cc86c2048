"""The data loader. It prefetches on threads, which need no shared memory, or in processes if those are faster."""

import atexit
import gc
import multiprocessing
import os
import pickle
import signal
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from kiln.data.batch import Batch, BatchSource, DatasetSource, Mapper, collate, map_here
from kiln.data.sampler import BatchIndexes, Sample, SampleIndex, Source
from kiln.errors import KilnError
from kiln.signals import STOP_SIGNALS

Step = TypeVar("Step")

_MIN_BATCHES = 8
_MIN_SECONDS = 1.0
_STARVED = 0.1
_CLEAR_GAIN = 1.1

_LARGEST_CHUNK = 16
"""Closing waits for the chunks that are being read."""
_STORED_BATCHES_AT_ONCE = 16
_BATCHES_AT_ONCE = 2
"""Workers continue with the next batch while one is stacked and pinned."""


class _Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any], piped: bool) -> None:
        self._read, self._piped = read, piped

    def __getitem__(self, step: Any) -> Any:
        try:
            batch = self._read(step)
        except KilnError as error:  # torch would bury it in a traceback
            return error
        return pickle.dumps(batch) if self._piped else batch


def read_in_processes(
    read: Callable[[Step], Any],
    steps: Iterable[Step],
    *,
    workers: int,
    prefetch: int,
    piped: bool,
    seed: int | None = None,
) -> Generator[Any, None, None]:
    """With `piped`, batches come as bytes through a pipe, and need no shared memory."""
    before, parent = set(multiprocessing.active_children()), os.getpid()
    # Workers inherit the mask: a signal to the whole process group must let them finish the step.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the worker count, which the plan chose, and about forking
            batches = iter(_data_loader(_Reader(read, piped), steps, workers, prefetch, seed))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    started = set(multiprocessing.active_children()) - before

    def stop_workers() -> None:
        # multiprocessing would send SIGTERM, which they block, and wait forever.
        if os.getpid() == parent:
            batches._shutdown_workers()  # type: ignore[attr-defined]
            for worker in started:
                worker.kill()

    atexit.register(stop_workers)
    try:
        for batch in batches:
            if isinstance(batch, KilnError):
                raise batch
            yield pickle.loads(batch) if piped else batch
    finally:
        atexit.unregister(stop_workers)
        stop_workers()


def _data_loader(
    reader: _Reader, steps: Iterable[Any], workers: int, prefetch: int, seed: int | None
) -> DataLoader[Any]:
    generator = torch.Generator()  # or the workers' seeds would be drawn from the global one
    return DataLoader(
        reader,
        sampler=steps,
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        prefetch_factor=max(1, -(-prefetch // workers)),
        worker_init_fn=lambda _: gc.freeze(),  # collecting an inherited CUDA tensor would abort the worker
        multiprocessing_context="fork",
        generator=generator if seed is None else generator.manual_seed(seed),
    )


class WorkerTrial:
    """Processes are tried once, and only if threads keep the loop waiting."""

    def __init__(
        self,
        *,
        in_flight: int,
        report: Callable[[float, bool], None],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`in_flight` batches are prefetched. `report` gets the speedup with processes, and whether they are kept."""
        self.wants_processes = False
        self._in_flight, self._report, self._clock = in_flight, report, clock
        self._thread_seconds = 0.0

    def time_threads(self, batches: Generator[Batch, None, None]) -> Iterator[Batch]:
        def conclude(waiting: float, working: float) -> None:
            self._thread_seconds = waiting + working
            self.wants_processes = waiting > _STARVED * self._thread_seconds

        return self._timed(batches, conclude)

    def time_processes(self, batches: Generator[Batch, None, None]) -> Iterator[Batch]:
        def conclude(waiting: float, working: float) -> None:
            gain = self._thread_seconds / (waiting + working)
            self.wants_processes = gain > _CLEAR_GAIN
            self._report(gain, self.wants_processes)

        return self._timed(batches, conclude)

    def _timed(
        self, batches: Generator[Batch, None, None], conclude: Callable[[float, float], None]
    ) -> Iterator[Batch]:
        waits: list[float] = []
        steps: list[float] = []
        with closing(batches):
            asked = self._clock()
            for number, batch in enumerate(batches):
                given = self._clock()
                yield batch
                wait, asked = given - asked, self._clock()
                if number < self._in_flight:  # these were read while the workers or the first step started
                    continue
                waits.append(wait)
                steps.append(asked - given)
                # Processes deliver in bursts, so only whole rounds are measured.
                is_whole = len(waits) >= _MIN_BATCHES and not len(waits) % self._in_flight
                if is_whole and sum(waits) + sum(steps) >= _MIN_SECONDS:
                    conclude(statistics.fmean(waits), statistics.median(steps))  # the median ignores evaluations
                    break
            yield from batches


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
