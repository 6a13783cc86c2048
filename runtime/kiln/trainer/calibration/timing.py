"""Times trial steps."""

import statistics
import time

from kiln.data.loading.batch import Batch
from kiln.trainer.engine import Engine

_MIN_STEPS, _MAX_STEPS = 2, 6
_ENOUGH_SECONDS = 2
_LR = 1e-6


def step_seconds(engine: Engine, batch: Batch) -> float:
    """The median step time. The engine must be warmed up."""
    seconds = [timed_step(engine, batch) for _ in range(_MIN_STEPS)]
    while len(seconds) < _MAX_STEPS and sum(seconds) < _ENOUGH_SECONDS:
        seconds.append(timed_step(engine, batch))
    return statistics.median(seconds)


def timed_step(engine: Engine, batch: Batch) -> float:
    start = time.perf_counter()
    engine.step(batch, _LR)
    engine.device.synchronize()
    return time.perf_counter() - start
