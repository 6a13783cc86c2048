"""The peak memory of a training step."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch import Tensor

from kiln.data.loading.batch import Batch
from kiln.trainer.engine import Engine

_COPIES_OF_A_TRAINED_WEIGHT = 7
"""Itself, its gradient and Adam's two moments; and a checkpoint's copy of three of those."""
_TEMPORARIES = 2
"""Beside what it keeps for the backward pass, a step needs about as much again for temporaries."""


def peak_bytes(engine: Engine, batch: Batch) -> int:
    """Leaves the model changed. Running out of memory raises."""
    return (_measured if engine.device.target.type == "cuda" else _counted)(engine, batch)


def _measured(engine: Engine, batch: Batch) -> int:
    target = engine.device.target
    engine.device.release_cache()
    # The optimizer allocates its state in its first step, and a micro-batch runs beside the previous one's gradients.
    engine.forward_backward(batch)
    engine.optimizer.zero_grad(set_to_none=False)  # they are scaled, and may be infinite
    engine.optimizer.step()
    # cuDNN's search takes whatever is free, and only once.
    torch.cuda.reset_peak_memory_stats(target)
    engine.forward_backward(batch)
    engine.optimizer.step()
    return torch.cuda.max_memory_allocated(target)


def _counted(engine: Engine, batch: Batch) -> int:
    """An estimate from the saved activations, since torch does not track CPU memory."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # it has no storage
            return tensor
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    # torch.func refuses to run under any hooks, though these only look. On torch 2.4, Transformers' masks use it.
    allowed = mock.patch.object(torch.autograd.graph, "disable_saved_tensors_hooks", nullcontext)
    with allowed, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine.forward_backward(batch)
    weights = 0
    for weight in engine.model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
        weights += weight.nbytes * (_COPIES_OF_A_TRAINED_WEIGHT if weight.requires_grad else 1)
    return weights + _TEMPORARIES * sum(kept.values())
