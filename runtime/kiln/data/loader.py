"""Reads batches ahead: on threads, which need no shared memory, or in processes for a torch data set."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

from kiln.data.batch import Batch, collate
from kiln.data.datasets import DatasetSource
from kiln.data.order import Draw
from kiln.data.processes import read_in_processes
from kiln.data.source import Sample, Source

_LARGEST_CHUNK = 16
"""Closing waits for the chunks that are being read."""


def read_samples(source: Source, draws: Sequence[Draw]) -> list[Sample]:
    samples = [source.load(draw.index, draw.rng()) for draw in draws]
    return [replace(sample, weight=0) if draw.padding else sample for sample, draw in zip(samples, draws, strict=True)]


def read_batch(source: Source, draws: Sequence[Draw]) -> Batch:
    return collate(read_samples(source, draws))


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
        self._collator = ThreadPoolExecutor(1, "kiln-collator")

    def batches(self, source: Source, steps: Iterable[Sequence[Draw]]) -> Generator[Batch, None, None]:
        read = partial(read_batch, source)
        if not self._workers:
            yield from map(self._stage, map(read, steps))
        elif self._processes or isinstance(source, DatasetSource):
            batches = read_in_processes(read, steps, workers=self._workers, prefetch=self._prefetch, piped=self._piped)
            with closing(batches):
                yield from self._ahead((self._collator.submit(self._stage, batch) for batch in batches), by=1)
        else:
            yield from self._ahead((self._submit(source, draws) for draws in steps), by=self._prefetch)

    def _ahead(self, coming: Iterable[Future[Batch]], *, by: int) -> Iterator[Batch]:
        ahead: deque[Future[Batch]] = deque()
        for future in coming:
            ahead.append(future)
            if len(ahead) > by:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._collator.shutdown(cancel_futures=True)

    def _submit(self, source: Source, draws: Sequence[Draw]) -> Future[Batch]:
        # All workers share each batch, so the first comes soon and memory does not grow with their number.
        size = min(_LARGEST_CHUNK, -(-len(draws) // self._workers))
        chunks = [
            self._readers.submit(read_samples, source, draws[at : at + size]) for at in range(0, len(draws), size)
        ]
        return self._collator.submit(self._assemble, chunks)

    def _assemble(self, chunks: list[Future[list[Sample]]]) -> Batch:
        return self._stage(collate([sample for chunk in chunks for sample in chunk.result()]))
