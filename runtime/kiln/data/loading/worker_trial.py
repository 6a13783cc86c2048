"""Benchmarks worker threads against processes during training, so that the first step is not delayed."""

import statistics
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from kiln.data.loading.batch import Batch

_MIN_BATCHES = 8
_MIN_SECONDS = 1.0
_STARVED = 0.1
_CLEAR_GAIN = 1.1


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
