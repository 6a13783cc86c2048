"""A training step that reads and writes fixed buffers, so that it can be captured and replayed as a CUDA graph."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from kiln.data.batch import Batch
from kiln.errors import CudaGraphsFailed, KilnError
from kiln.tasks import Task
from kiln.tasks.models.layers import first_line
from kiln.trainer.device import Device

_never_freed: list[object] = []
"""The destructor of a graph whose capture did not end can abort the process."""

MOST_GRAPHS = 96
_OTHER_WEIGHTS = "the steps differ in which weights they use"


class Steppable(Protocol):
    """What a captured step needs of the engine."""

    task: Task
    model: nn.Module
    device: Device
    optimizer: torch.optim.Optimizer

    def accumulate_gradients(self, batch: Batch, divisor: Tensor) -> Tensor: ...

    def optimizer_step(self) -> None: ...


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


@dataclass
class _Graph:
    inputs: Batch
    replay: Callable[[], None] | None = None
    kept: list[Tensor] = field(default_factory=list)
    """What the model had cached at the capture, such as rotary embeddings. It may replace that, and free it."""


class CudaGraphStep:
    """Captured or not, a step gives the same result. A shape's first step is usually eager, as its warm-up.

    A batch is one graph. Micro-batches that were laid out in shapes of their own would need too many, so each of those
    is a graph that adds to fixed gradients, and the optimizer step is another.
    """

    def __init__(self, engine: Steppable) -> None:
        self.failure: str | None = None
        """Why capturing has stopped."""
        self.capture = capture_on(engine.device.target)
        self._engine: Steppable = weakref.proxy(engine)  # a cycle would keep a trial's GPU memory
        self._graphs: dict[object, _Graph] = {}
        self._gradients: dict[nn.Parameter, Tensor] = {}
        self._skips_warm_up = False
        self._loss, self._divisor, *self._rates = (
            torch.zeros((), device=engine.device.target) for _ in range(2 + len(engine.optimizer.param_groups))
        )

    @property
    def captured(self) -> int:
        return sum(graph.replay is not None for graph in self._graphs.values())

    def __call__(self, batch: Batch, rates: list[float]) -> Tensor:
        """`batch` is on the device, and `rates` has a learning rate for each of the optimizer's groups."""
        batch = replace(batch, tensors=self._engine.task.pad_for_graph(batch.tensors))
        for scalar, value in zip((self._divisor, *self._rates), (batch.total_weight, *rates), strict=True):
            scalar.fill_(value)
        if self.failure:
            self._gradients.clear()
            self._step(batch)
        elif parts := batch.laid_out_parts():
            self._loss.zero_()
            known = len(self._gradients)
            for part in parts:
                self._call(self._accumulate, part)
            if 0 < known < len(self._gradients):
                self.release(_OTHER_WEIGHTS)
            self._call(self._update, Batch({}, batch.weights.new_empty(0), 0, 0))
        else:
            self._call(self._step, batch)
        self._skips_warm_up = self._engine.task.warms_up_once and hasattr(torch.compiler, "set_stance")
        return self._loss.clone()

    def release(self, reason: str) -> bool:
        """Frees the graphs' memory for good. False if there was none."""
        had_graphs, self.failure = bool(self._graphs), self.failure or reason
        self.release_memory()
        return had_graphs

    def release_memory(self) -> None:
        self._engine.device.synchronize()
        self._graphs.clear()
        self.capture = NoCapture()

    def _step(self, batch: Batch) -> None:
        self._loss.copy_(self._engine.accumulate_gradients(batch, self._divisor))
        self._optimizer_step()

    def _accumulate(self, part: Batch) -> None:
        with self._fixed_gradients():
            self._loss += self._engine.accumulate_gradients(part, self._divisor)
            self._gradients |= {each: each.grad for each in self._engine.model.parameters() if each.grad is not None}

    def _update(self, _: Batch) -> None:
        with self._fixed_gradients():
            self._optimizer_step()
        torch._foreach_zero_(list(self._gradients.values()))

    def _optimizer_step(self) -> None:
        with self._overriding_param_groups("lr", self._rates):
            self._engine.optimizer_step()

    def _call(self, work: Callable[[Batch], None], batch: Batch) -> None:
        shape = work.__name__, batch.store, *((name, each.shape, each.dtype) for name, each in batch.tensors.items())
        if graph := self._graphs.get(shape):
            for name, tensor in batch.tensors.items():
                graph.inputs.tensors[name].copy_(tensor)
            graph.inputs.weights.copy_(batch.weights)
            if not graph.replay:
                self._try_capture(work, graph)
            (graph.replay or partial(work, graph.inputs))()
        elif self.failure or len(self._graphs) >= MOST_GRAPHS:
            work(batch)
        else:
            graph = _Graph(batch.map(partial(Tensor.clone, memory_format=torch.contiguous_format)))
            if self._skips_warm_up:
                self._try_capture_unseen(work, graph)
            (graph.replay or partial(self.capture.warm_up, partial(work, graph.inputs)))()
            self._graphs[shape] = graph

    def _try_capture(self, work: Callable[[Batch], None], graph: _Graph) -> None:
        try:
            return self._capture(work, graph)
        except KilnError:
            raise
        except Exception as error:
            reason = f"the capture failed: {first_line(error)}"
        self._engine.optimizer.zero_grad()
        self.release(reason)
        return None

    def _try_capture_unseen(self, work: Callable[[Batch], None], graph: _Graph) -> None:
        """A shape that must be compiled first gets its warm-up after all: tuning kernels would break the capture."""
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                self._capture(work, graph)
        except KilnError:
            raise
        except Exception:
            self._engine.optimizer.zero_grad()

    def _capture(self, work: Callable[[Batch], None], graph: _Graph) -> None:
        known = dict(self._gradients)
        try:
            # The fused kernel is the same either way, and torch warns if this is set outside a capture.
            with self._overriding_param_groups("capturable", [True] * len(self._rates)):
                replay = self.capture.capture(partial(work, graph.inputs))
            if len(self._gradients) > len(known):  # one in the graphs' pool would be overwritten by other graphs
                raise RuntimeError(_OTHER_WEIGHTS)
        finally:
            self._gradients = known
        graph.replay = replay
        for module in self._engine.model.modules():
            graph.kept += [each for each in (*vars(module).values(), *module._buffers.values()) if type(each) is Tensor]

    @contextmanager
    def _fixed_gradients(self) -> Iterator[None]:
        """Elsewhere the weights have no gradients between steps."""
        for weight, gradient in self._gradients.items():
            weight.grad = gradient
        try:
            yield
        finally:
            self._engine.optimizer.zero_grad()

    @contextmanager
    def _overriding_param_groups(self, key: str, values: list[Tensor] | list[bool]) -> Iterator[None]:
        """Temporary, since checkpoints store the parameter groups."""
        groups = self._engine.optimizer.param_groups
        before = [dict(group) for group in groups]
        for group, value in zip(groups, values, strict=True):
            group[key] = value
        try:
            yield
        finally:
            for group, own in zip(groups, before, strict=True):
                if key in own:
                    group[key] = own[key]
                else:
                    del group[key]
