"""Stands in for a CUDA graph on the CPU: the captured operators run again on the same memory, with no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before, self.seen = [], [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        for tensor in _tensors(inputs):
            if _address(tensor) not in self.seen:
                self.seen.add(_address(tensor))
                self.before.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        result = func(*args, **kwargs or {})
        outputs = [tensor.detach() for tensor in _tensors(result)]
        self.seen.update(map(_address, outputs))
        if func.namespace != "profiler" and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, inputs, outputs))
        return result

    def replay(self):
        for func, (args, kwargs), outputs in self.calls:
            with torch.set_grad_enabled(False):
                for fixed, new in zip(outputs, _tensors(func(*args, **kwargs)), strict=True):
                    if _address(fixed) != _address(new):
                        fixed.copy_(new)


class ReplayingCapture:
    def warm_up(self, step):
        step()

    def capture(self, step):
        graph = _Graph()
        try:
            with torch.random.fork_rng(devices=[]), graph:
                step()
        finally:  # a capture runs nothing
            for storage, content in graph.before:
                storage.copy_(content)
        return graph.replay
