"""The checkpoint of a hand-written loop: any objects that have a `state_dict`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kiln.checkpoints import state
from kiln.checkpoints.serialization import pack, unpack
from kiln.checkpoints.store import Checkpoint
from kiln.data.loading.seeds import random_state, set_random_state
from kiln.errors import InputError

_REST = "rest-of-state"
"""The hyphen keeps it from clashing with an object's name, which is a keyword argument."""


class StatefulObjects:
    def __init__(self, objects: dict[str, Any]) -> None:
        for name, kept in objects.items():
            if not isinstance(kept, dict) and not hasattr(kept, "load_state_dict"):
                raise InputError(f"{name} has no state_dict, and cannot be saved.", "keep plain values in a dict.")
        self._models = {name: kept for name, kept in objects.items() if isinstance(kept, nn.Module)}
        self._others = {name: kept for name, kept in objects.items() if name not in self._models}
        self._named = nn.ModuleDict({name: state.unwrapped(model) for name, model in self._models.items()})
        self.size = state.checkpoint_bytes(self._named)
        pack({name: self._state_of(kept) for name, kept in self._others.items()}, {})  # fails before training

    def snapshot(self, step: int, position: dict[str, Any], *, ends_epoch: bool) -> Checkpoint:
        rest: dict[str, Tensor] = {}
        others = {name: self._state_of(kept) for name, kept in self._others.items()}
        # The loop may be in the middle of gradient accumulation.
        gradients = {name: weight.grad for name, weight in self._named.named_parameters() if weight.grad is not None}
        document = pack({"objects": others, "position": position, "gradients": gradients}, rest)
        files = {name: state.copy_weights(model) for name, model in self._models.items()} | {_REST: rest}
        return Checkpoint(step=step, tensors=files, state={"loop": document}, score=[] if ends_epoch else None)

    def restore(self, snapshot: Checkpoint) -> dict[str, Any]:
        """Returns the loop's position."""
        saved = unpack(snapshot.state["loop"], snapshot.tensors[_REST]) if "loop" in snapshot.state else {"objects": {}}
        names = sorted({*snapshot.tensors, *saved["objects"]} - {_REST})
        if "position" not in saved or names != sorted({*self._models, *self._others}):
            cause = f"the checkpoint is from a different loop, which saved {', '.join(names)}."
            raise InputError(cause, "pass the same objects under the same names, or use another folder.")
        for name, model in self._models.items():
            state.require_same_weights(model, snapshot.tensors[name])
            state.load_weights(model, snapshot.tensors[name])
        for name, kept in self._others.items():
            if isinstance(kept, Optimizer):
                state.load_optimizer(kept, self._named, saved["objects"][name])
            elif isinstance(kept, dict):
                kept.update(saved["objects"][name])
            elif saved["objects"][name]:  # a scaler that was off has none
                kept.load_state_dict(saved["objects"][name])
        for name, gradient in saved["gradients"].items():
            weight = self._named.get_parameter(name)
            weight.grad = torch.empty_like(weight).copy_(gradient)
        return saved["position"]

    def _state_of(self, kept: Any) -> Any:
        if isinstance(kept, Optimizer):
            return state.optimizer_state(kept, self._named)
        return kept if isinstance(kept, dict) else kept.state_dict()


def device_random_state() -> dict[str, Any]:
    return random_state() | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def set_device_random_state(saved: dict[str, Any]) -> None:
    set_random_state(saved)
    if "cuda" in saved and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(saved["cuda"])
