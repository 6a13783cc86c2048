"""The state of an FSDP model, in the same form as an unsharded one's. Every rank must make these calls."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.optim import Optimizer

from kiln.checkpoints.state import groups_with, portable, saved_tensors


def gather(model: nn.Module, optimizer: Optimizer, *, frozen: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The full state on rank 0, and nothing on the other ranks."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=not frozen)
    weights, state = cast(tuple[dict[str, Any], dict[str, Any]], get_state_dict(model, optimizer, options=options))
    wanted = {name: weights[name].clone() for name in saved_tensors(model, frozen=frozen) if name in weights}
    return wanted, portable(state.get("state", {}), state.get("param_groups", []))


def scatter(model: nn.Module, optimizer: Optimizer, weights: Mapping[str, Tensor], saved: dict[str, Any]) -> None:
    _, own = cast(tuple[object, dict[str, Any]], get_state_dict(model, optimizer))
    # torch wants a state for every weight, even for one that has had no gradient yet.
    unused = {
        name: {key: value.new_zeros(()) if key == "step" else _zeros(value) for key, value in state.items()}
        for name, state in own["state"].items()
        if name not in saved["state"]
    }
    state = {"state": unused | saved["state"], "param_groups": groups_with(saved, own["param_groups"])}
    options = StateDictOptions(full_state_dict=True, strict=False)
    set_state_dict(model, optimizer, model_state_dict=dict(weights), optim_state_dict=state, options=options)


def scatter_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    set_model_state_dict(model, dict(weights), options=StateDictOptions(full_state_dict=True, strict=False))


def _zeros(value: Any) -> Any:
    return torch.zeros(value.shape, dtype=value.dtype) if isinstance(value, Tensor) else value
