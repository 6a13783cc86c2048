"""Times JPEG decoding and batching on one core: `python -m benchmarks.speed.pipeline FOLDER`.

Stock batches are normalized floats. torchkiln's are uint8, which the device flips and normalizes.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.speed.job import photos
from kiln.data.loader import Loader
from kiln.data.vision.dataset import Room
from kiln.settings import Settings
from kiln.tasks import Tensors
from kiln.tasks.builtin import open_task
from kiln.trainer.device import keep_freed_memory
from kiln.trainer.schedule import make_schedule

_BATCH_SIZE = 128


def measure(folder: Path, cache: Path) -> dict[str, float]:
    settings = Settings(
        data=folder, val=folder, pretrained=False, batch_size=_BATCH_SIZE, cache=cache, color_jitter=0, erase=0
    )
    task = open_task(settings)[0]
    source, sampler, stock = task.train_set, make_schedule(task, settings).sampler, photos(folder, 224)

    def speed(batches: Iterable[object]) -> float:
        began = time.perf_counter()
        for _ in batches:
            pass
        return len(source) / (time.perf_counter() - began)

    def epoch(number: int, then: Callable[[Tensors], object] = len) -> float:
        steps = range(number * sampler.steps_per_epoch, (number + 1) * sampler.steps_per_epoch)
        return speed(then(batch.tensors) for batch in loader.batches(source, map(sampler.batch_indexes, steps)))

    found = {
        name: speed(torch.utils.data.DataLoader(stock, _BATCH_SIZE, shuffle=True, num_workers=workers))
        for name, workers in (("stock, in a worker", 1), ("stock, in the loop", 0))
    }
    keep_freed_memory()  # as the plan does on a CPU
    with closing(Loader(workers=1, prefetch=4)) as loader:
        found["torchkiln, a single epoch"] = epoch(0)
        with source.caching(Room(folder=cache, most_bytes=2**40, free_bytes=0)):
            found |= {"torchkiln, the first of several": epoch(0), "torchkiln, later epochs": epoch(1)}
            return found | {"torchkiln, later epochs, with the device's part on this core": epoch(2, task.prepare)}


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps(measure(Path(sys.argv[1]), Path(name))))
