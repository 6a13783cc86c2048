"""What a checkpoint holds: counters, and model and optimizer state by parameter name, whatever wraps or shards them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kiln.checkpoints.store import Checkpoint, on_cpu, pack, unpack
from kiln.data.batch import random_state, set_random_state
from kiln.errors import InputError

_MACHINE_SPECIFIC = {"params", "param_names", "fused", "foreach", "capturable"}

_REST = "rest-of-state"
"""The hyphen keeps it from clashing with an object's name, which is a keyword argument."""


@dataclass(kw_only=True)
class TrainState:
    """Covers the whole run, across resumes. A checkpoint holds it as JSON."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    seconds_before_tokens: float = 0.0
    """The part of `train_seconds` that `tokens` does not cover, since older checkpoints hold no token count."""
    data_wait_seconds: float = 0.0
    unreadable: dict[str, str] = field(default_factory=dict)
    """The samples that failed when they were read, and why."""
    validated_step: int = 0
    validated_seconds: float = 0.0
    """`train_seconds` at that step."""
    metrics: dict[str, Any] = field(default_factory=dict)
    metric: str | None = None
    """The one that selects the best weights."""
    best_score: list[float] | None = None
    validations_since_best: int = 0
    first_answers: dict[str, str] = field(default_factory=dict)
    """The task's `sample_answers` before training."""

    def __post_init__(self) -> None:
        if not self.tokens:
            self.seconds_before_tokens = self.train_seconds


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


class StatefulObjects:
    def __init__(self, objects: dict[str, Any]) -> None:
        for name, kept in objects.items():
            if not isinstance(kept, dict) and not hasattr(kept, "load_state_dict"):
                raise InputError(f"{name} has no state_dict, and cannot be saved.", "keep plain values in a dict.")
        self._models = {name: kept for name, kept in objects.items() if isinstance(kept, nn.Module)}
        self._others = {name: kept for name, kept in objects.items() if name not in self._models}
        self._named = nn.ModuleDict({name: unwrapped(model) for name, model in self._models.items()})
        self.size = checkpoint_bytes(self._named)
        pack({name: self._state_of(kept) for name, kept in self._others.items()}, {})  # fails before training

    def snapshot(self, step: int, position: dict[str, Any], *, ends_epoch: bool) -> Checkpoint:
        rest: dict[str, Tensor] = {}
        others = {name: self._state_of(kept) for name, kept in self._others.items()}
        # The loop may be in the middle of gradient accumulation.
        gradients = {name: weight.grad for name, weight in self._named.named_parameters() if weight.grad is not None}
        document = pack({"objects": others, "position": position, "gradients": gradients}, rest)
        files = {name: copy_weights(model) for name, model in self._models.items()} | {_REST: rest}
        return Checkpoint(step=step, tensors=files, state={"loop": document}, score=[] if ends_epoch else None)

    def restore(self, snapshot: Checkpoint) -> dict[str, Any]:
        """Returns the loop's position."""
        saved = unpack(snapshot.state["loop"], snapshot.tensors[_REST]) if "loop" in snapshot.state else {"objects": {}}
        names = sorted({*snapshot.tensors, *saved["objects"]} - {_REST})
        if "position" not in saved or names != sorted({*self._models, *self._others}):
            cause = f"the checkpoint is from a different loop, which saved {', '.join(names)}."
            raise InputError(cause, "pass the same objects under the same names, or use another folder.")
        for name, model in self._models.items():
            require_same_weights(model, snapshot.tensors[name])
            load_weights(model, snapshot.tensors[name])
        for name, kept in self._others.items():
            if isinstance(kept, Optimizer):
                load_optimizer(kept, self._named, saved["objects"][name])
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
            return optimizer_state(kept, self._named)
        return kept if isinstance(kept, dict) else kept.state_dict()


def device_random_state() -> dict[str, Any]:
    return random_state() | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def set_device_random_state(saved: dict[str, Any]) -> None:
    set_random_state(saved)
    if "cuda" in saved and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(saved["cuda"])
