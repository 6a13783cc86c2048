"""Real threads and processes, under a clock that the test sets."""

import os
from contextlib import closing

import numpy as np
import pytest

from kiln.data.loader import Loader, WorkerTrial
from kiln.data.sampler import BatchSampler
from kiln.tasks import Sample


class Signed:
    def __len__(self):
        return 300

    def load(self, index, rng):
        return Sample({"index": np.array(index), "pid": np.array(os.getpid())})


@pytest.mark.parametrize(
    ("thread_wait", "process_wait", "reports", "ends_in_processes"),
    [(0.01, 0, [], False), (1, 0.2, [(pytest.approx(2 / 1.2), True)], True), (1, 1.5, [(0.8, False)], False)],
)
def test_processes_are_tried_if_the_loop_waits_and_stay_if_faster(
    thread_wait, process_wait, reports, ends_in_processes
):
    recorder, now, in_processes, waits = [], [0.0], [], [0.0]

    def clock():
        now[0] += waits.pop() if waits else 0
        return now[0]

    class Timed(WorkerTrial):
        def _timed(self, batches, conclude):
            def waited():
                for batch in batches:
                    waits.append(thread_wait if batch.tensors["pid"][0] == os.getpid() else process_wait)
                    yield batch

            return super()._timed(waited(), conclude)

    steps = list(map(BatchSampler(samples=300, batch_size=5, seed=0).batch_indexes, range(60)))
    trial = Timed(in_flight=4, report=lambda *message: recorder.append(message), clock=clock)
    with closing(Loader(workers=2, prefetch=2)) as loader:
        for batch, sampled in zip(loader.batches(Signed(), steps, trial), steps, strict=True):
            assert batch.tensors["index"].tolist() == sampled.indexes.tolist()
            in_processes.append(bool(batch.tensors["pid"][0] != os.getpid()))
            waits.clear()
            now[0] += 1
    assert (recorder, any(in_processes), in_processes[-1]) == (reports, bool(reports), ends_in_processes)
    assert not any(in_processes[:12])
