"""What is diagnosed of a command from outside. The GPU readings are made up, and the clock is the test's."""

import mmap

import psutil
import pytest

from kiln.jobs.child import failure_of
from kiln.jobs.recorder import ResourceMonitor
from kiln.observe.events import Warned
from kiln.system.usage import GpuUsage


def warnings_of(utilizations=(), gpu_bytes=lambda now: 2**30, each_reading=lambda: None):
    events, now = [], 0

    def gpus():
        each_reading()
        memory = {"used_bytes": gpu_bytes(now), "total_bytes": 24 * 2**30}
        return tuple(
            GpuUsage(index=n, name="GPU", uuid=str(n), utilization=u, **memory) for n, u in enumerate(utilizations)
        )

    monitor = ResourceMonitor(events.append, gpus, lambda: [psutil.Process()])
    for now in range(0, 135, 3):
        monitor.poll(now, 0)
    return [event.cause for event in events if isinstance(event, Warned)]


@pytest.mark.parametrize(
    ("utilizations", "starts"),
    [
        ([0.9, 0.8], []),
        ([None], []),
        ([0], ["the GPU is idle"]),
        ([0.2], ["the GPU is starved"]),
        ([0.9, 0, 0], ["2 of 3 GPUs (1"]),
    ],
)
def test_an_idle_gpu_is_told_once(utilizations, starts):
    assert [cause[: len(start)] for cause, start in zip(warnings_of(utilizations), starts, strict=True)] == starts


def test_growing_memory_is_told_and_memory_that_fills_once_is_not():
    (cause,) = warnings_of([0.9], lambda now: 2**30 + now * 2**24)
    assert cause.startswith("memory is growing steadily on the GPU, by 432 MB in 27.0 s")
    assert not warnings_of([0.9], lambda now: min(now, 12) * 2**30)
    kept = []

    def leak():
        if len(kept) < 12:
            kept.append(mmap.mmap(-1, 2**24, flags=mmap.MAP_PRIVATE))
            kept[-1].write(bytes(2**24))

    (cause,) = warnings_of(each_reading=leak)
    assert "in the command's processes" in cause


@pytest.mark.parametrize(
    ("status", "output", "has_oom_kill", "cause"),
    [
        (1, "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\nx.ChildFailedError:\n====", False, "ran out of GPU"),
        (
            1,
            "RuntimeError: CUDA out of memory.\nretrying\nValueError: no",
            False,
            "exited with status 1: ValueError: no",
        ),
        (137, "", True, "ran out of memory (RAM)"),
        (1, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", True, "ran out of memory (RAM)"),
        (137, "", False, "was killed by SIGKILL"),
        (2, "usage: a.py\na.py: error: no --lr", True, "exited with status 2: a.py: error: no --lr"),
    ],
)
def test_the_cause_of_a_failure(status, output, has_oom_kill, cause):
    assert failure_of("a.py", status, output, has_oom_kill=has_oom_kill).cause.startswith(f"a.py {cause}")
