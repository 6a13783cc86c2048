"""The only part of a graphed step that needs CUDA."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from kiln.errors import CudaGraphsFailed
from kiln.tasks.models.failures import first_line

_never_freed: list[object] = []
"""The destructor of a graph whose capture did not end can abort the process."""


class Capture(Protocol):
    def warm_up(self, step: Callable[[], None]) -> None:
        """Runs the step."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Records the step without running it, and returns a function that replays it."""


class NoCapture:
    """On a CPU, the step itself stands for its graph."""

    def warm_up(self, step: Callable[[], None]) -> None:
        step()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step


class CudaCapture:
    """Its graphs share one memory pool, which is safe since none leaves a result in it."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        """Also those whose step raised: a pool that has lost its last graph cannot take another."""
        self._is_warm, self._has_run_eagerly = False, True

    def warm_up(self, step: Callable[[], None]) -> None:
        """On the stream of the capture, so that its workspaces exist by then."""
        if not self._is_warm:
            # Compiling leaves autograd graphs in cycles, which would tie the weights' gradients to the default stream.
            gc.collect()
        self._is_warm = self._has_run_eagerly = True
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                step()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Any error but CudaGraphsFailed leaves CUDA as it was."""
        if self._has_run_eagerly:
            gc.collect()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # a capture cannot take over cached memory
        self._has_run_eagerly = False
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # Not torch.cuda.graph(), which stays on its stream after a failure, and hides which part failed.
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            # thread_local: the loader's threads pin memory meanwhile.
            _fatal_on_error(graph, lambda: graph.capture_begin(pool=self._pool, capture_error_mode="thread_local"))
            try:
                step()
            finally:
                _fatal_on_error(graph, graph.capture_end)
        return graph.replay


def capture_on(device: torch.device) -> Capture:
    return CudaCapture() if device.type == "cuda" else NoCapture()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying an old graph in the middle of a capture would break it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fatal_on_error(graph: object, call: Callable[[], None]) -> None:
    """After such a failure, torch's generator and allocator may behave as if the capture had not ended."""
    try:
        call()
    except Exception as error:
        _never_freed.append(graph)
        raise CudaGraphsFailed(first_line(error.__context__ or error)) from None
