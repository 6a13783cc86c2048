"""The only part of a graphed step that needs CUDA."""

import gc
from collections.abc import Callable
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

    def warm_up(self, step: Callable[[], None]) -> None:
        """On the stream of the capture, so that its workspaces exist by then."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                step()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Any error but CudaGraphsFailed leaves CUDA as it was."""
        gc.collect()  # destroying an old graph in the middle of a capture would break it
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a capture cannot take over cached memory
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph(), which stays on its stream after a failure, and hides which part failed.
        with torch.cuda.stream(self._stream):
            # thread_local: the loader's threads pin memory meanwhile.
            _fatal_on_error(graph, lambda: graph.capture_begin(pool=self._pool, capture_error_mode="thread_local"))
            try:
                step()
            finally:
                _fatal_on_error(graph, graph.capture_end)
        return graph.replay


def capture_on(device: torch.device) -> Capture:
    return CudaCapture() if device.type == "cuda" else NoCapture()


def _fatal_on_error(graph: object, call: Callable[[], None]) -> None:
    """After such a failure, torch's generator and allocator may behave as if the capture had not ended."""
    try:
        call()
    except Exception as error:
        _never_freed.append(graph)
        raise CudaGraphsFailed(first_line(error.__context__ or error)) from None
