"""A training step that reads and writes fixed buffers, so that one CUDA graph for each shape can replay it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kiln.data.loading.batch import Batch
from kiln.errors import KilnError
from kiln.tasks.models.failures import first_line
from kiln.trainer.cuda_graph_capture import capture_on

if TYPE_CHECKING:
    from kiln.trainer.engine import Engine

MOST_GRAPHS = 32


@dataclass
class _Graph:
    inputs: Batch
    replay: Callable[[], None] | None = None


class CudaGraphStep:
    """A shape's first step is not captured, and is its warm-up. Captured or not, a step gives the same result."""

    def __init__(self, engine: "Engine") -> None:
        self.failure: str | None = None
        """Why capturing has stopped."""
        self.capture = capture_on(engine.device.target)
        self._engine: Engine = weakref.proxy(engine)  # a cycle would keep a trial's GPU memory
        self._graphs: dict[object, _Graph] = {}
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
        shape = batch.store, *((name, tensor.shape, tensor.dtype) for name, tensor in batch.tensors.items())
        if graph := self._graphs.get(shape):
            for name, tensor in batch.tensors.items():
                graph.inputs.tensors[name].copy_(tensor)
            graph.inputs.weights.copy_(batch.weights)
            graph.replay = graph.replay or self._try_capture(graph.inputs)
            (graph.replay or partial(self.run, graph.inputs))()
        elif self.failure or len(self._graphs) >= MOST_GRAPHS:
            self.run(batch)
        else:
            inputs = batch.map(partial(Tensor.clone, memory_format=torch.contiguous_format))
            self.capture.warm_up(partial(self.run, inputs))
            self._graphs[shape] = _Graph(inputs)
        return self._loss.clone()

    def run(self, inputs: Batch) -> None:
        """All that a graph holds."""
        self._loss.copy_(self._engine.accumulate_gradients(inputs, self._divisor))
        with self._overriding_param_groups("lr", self._rates):
            self._engine.optimizer_step()

    def release(self, reason: str) -> bool:
        """Frees the graphs' memory for good. False if there was none."""
        had_graphs, self.failure = bool(self._graphs), self.failure or reason
        self._engine.device.synchronize()
        self._graphs.clear()
        return had_graphs

    def _try_capture(self, inputs: Batch) -> Callable[[], None] | None:
        try:
            # The fused kernel is the same either way, and torch warns if this is set outside a capture.
            with self._overriding_param_groups("capturable", [True] * len(self._rates)):
                return self.capture.capture(partial(self.run, inputs))
        except KilnError:
            raise
        except Exception as error:
            reason = f"the capture failed: {first_line(error)}"
        self._engine.optimizer.zero_grad()
        self.release(reason)
        return None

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
