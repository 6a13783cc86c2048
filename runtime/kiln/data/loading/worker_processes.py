"""Prefetches batches in DataLoader worker processes."""

import atexit
import gc
import multiprocessing
import os
import pickle
import signal
import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from kiln.errors import KilnError
from kiln.signals import STOP_SIGNALS

Step = TypeVar("Step")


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
    read: Callable[[Step], Any], steps: Iterable[Step], *, workers: int, prefetch: int, piped: bool
) -> Generator[Any, None, None]:
    """With `piped`, batches come as bytes through a pipe, and need no shared memory."""
    before, parent = set(multiprocessing.active_children()), os.getpid()
    # Workers inherit the mask: a signal to the whole process group must let them finish the step.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the worker count, which the plan chose, and about forking
            batches = iter(_data_loader(_Reader(read, piped), steps, workers, prefetch))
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


def _data_loader(reader: _Reader, steps: Iterable[Any], workers: int, prefetch: int) -> DataLoader[Any]:
    return DataLoader(
        reader,
        sampler=steps,
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        prefetch_factor=max(1, -(-prefetch // workers)),
        worker_init_fn=lambda _: gc.freeze(),  # collecting an inherited CUDA tensor would abort the worker
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or its seed would be drawn from the global generator
    )
