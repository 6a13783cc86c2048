"""Model and optimizer state by parameter name, independent of the device, the memory format and any wrappers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kiln.checkpoints.serialization import on_cpu
from kiln.errors import InputError

_MACHINE_SPECIFIC = {"params", "param_names", "fused", "foreach", "capturable"}


def unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        (model,) = model.children()
    return model


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP keeps a gathered copy, which would miss any change."""
    for module in model.modules():
        if hasattr(module, "reshard") and hasattr(module, "unshard"):
            module.reshard()  # type: ignore[operator]


def checkpoint_bytes(model: nn.Module, *, frozen: bool = True) -> int:
    """The weights, and Adam's two moments."""
    return 3 * sum(tensor.numel() * tensor.element_size() for tensor in saved_tensors(model, frozen=frozen).values())


def saved_tensors(model: nn.Module, *, frozen: bool = True) -> dict[str, Tensor]:
    """The model's own tensors, tied ones once."""
    firsts: dict[int, tuple[str, Tensor]] = {}
    tensors = unwrapped(model).state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        # A quantized weight has its scales under its own name.
        owner = tensors.get(name.partition(".weight.")[0] + ".weight", tensor) if ".weight." in name else tensor
        is_frozen = isinstance(owner, nn.Parameter) and not owner.requires_grad
        if isinstance(tensor, Tensor) and (frozen or not is_frozen):
            firsts.setdefault(id(tensor), (name.replace("_orig_mod.", ""), tensor))
    return dict(firsts.values())


def copy_weights(model: nn.Module, *, frozen: bool = True) -> dict[str, Tensor]:
    return {name: on_cpu(tensor) for name, tensor in saved_tensors(model, frozen=frozen).items()}


def require_same_weights(model: nn.Module, weights: Mapping[str, Tensor], *, frozen: bool = True) -> None:
    own, needed = saved_tensors(model), saved_tensors(model, frozen=frozen)
    for name in [*needed, *weights]:
        here, there = (tuple(side[name].shape) if name in side else "absent" for side in (own, weights))
        if here != there:
            cause = f"the checkpoint is from another model: {name} is {there} in it, and {here} in this model."
            raise InputError(cause, "use the model that wrote it, or start over with --fresh.")


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    reshard(model)
    own = saved_tensors(model)
    for name, tensor in weights.items():
        copy_into(own[name], tensor)


@torch.no_grad()
def copy_into(own: Any, whole: Tensor) -> Tensor:
    """A tensor that FSDP has sharded takes only this rank's rows, so no rank reads or holds the others."""
    if (mesh := getattr(own, "device_mesh", None)) is not None:
        rows, rank = -(-len(whole) // mesh.size()), mesh.get_local_rank()
        own.to_local().copy_(whole[rank * rows : (rank + 1) * rows])
    else:
        own.copy_(whole)
    return own


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    document, names = optimizer.state_dict(), [name for name, _ in _named_parameters(optimizer, model)]
    return portable({names[place]: state for place, state in document["state"].items()}, document["param_groups"])


def portable(state: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    kept = [{key: value for key, value in group.items() if key not in _MACHINE_SPECIFIC} for group in groups]
    return {"state": state, "groups": kept}


def groups_with(saved: dict[str, Any], groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if len(saved["groups"]) != len(groups):
        raise InputError(
            "the checkpoint is from another optimizer.", "use the optimizer that wrote it, or start over with --fresh."
        )
    return [own | theirs for own, theirs in zip(groups, saved["groups"], strict=True)]


def load_optimizer(optimizer: Optimizer, model: nn.Module, saved: dict[str, Any]) -> None:
    state = {
        place: {key: _like(parameter, value) for key, value in saved["state"][name].items()}
        for place, (name, parameter) in enumerate(_named_parameters(optimizer, model))
        if name in saved["state"]
    }
    groups = groups_with(saved, optimizer.state_dict()["param_groups"])
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _like(parameter: Tensor, value: Any) -> Any:
    """Fused optimizers read a weight and its moments in memory order, so their memory formats must match."""
    if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
        return copy_into(torch.zeros_like(parameter, dtype=value.dtype), value)
    return value


def _named_parameters(optimizer: Optimizer, model: nn.Module) -> list[tuple[str, Tensor]]:
    names = {id(tensor): name for name, tensor in saved_tensors(model).items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [(names.get(id(parameter), f"#{place}"), parameter) for place, parameter in enumerate(parameters)]
