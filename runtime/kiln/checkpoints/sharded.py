"""The state of an FSDP model, in the same form as an unsharded one's. Every rank must make this call."""

from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim import Optimizer

from kiln.checkpoints.state import portable, saved_tensors


def gather(model: nn.Module, optimizer: Optimizer, *, frozen: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The full state on rank 0, and nothing on the other ranks."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=not frozen)
    weights, state = cast(tuple[dict[str, Any], dict[str, Any]], get_state_dict(model, optimizer, options=options))
    wanted = {name: weights[name].clone() for name in saved_tensors(model, frozen=frozen) if name in weights}
    return wanted, portable(state.get("state", {}), state.get("param_groups", []))
