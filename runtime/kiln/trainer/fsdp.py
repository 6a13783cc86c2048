"""Shards a model with FSDP2, block by block, and gathers its state. It needs torch 2.6."""

from collections import Counter
from contextlib import ExitStack
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.optim import Optimizer
from torch.utils._pytree import tree_any_only, tree_map_only

from kiln.checkpoints.store import portable, saved_tensors
from kiln.plan import Variant
from kiln.tasks.task import blocks_of
from kiln.trainer.device import Device


def gather(model: nn.Module, optimizer: Optimizer, *, frozen: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The full state on rank 0, and nothing on the other ranks."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=not frozen)
    weights, state = cast(tuple[dict[str, Any], dict[str, Any]], get_state_dict(model, optimizer, options=options))
    wanted = {name: weights[name].clone() for name in saved_tensors(model, frozen=frozen) if name in weights}
    return wanted, portable(state.get("state", {}), state.get("param_groups", []))


def shard(
    model: nn.Module, device: Device, variant: Variant, group: ProcessGroup, *, skips_parameters: bool
) -> nn.Module:
    """Under autocast on a GPU, a micro-batch moves 8 bytes a parameter, of which 4 are its fp32 gradient.

    A block is gathered twice, in half precision, so autocast has no copy to keep until the backward pass. What is
    outside the blocks is gathered once, in its own dtype, so the embeddings and the residual stream are as with DDP.
    """
    mesh = DeviceMesh.from_group(group, device.target.type)

    def wrap(module: nn.Module, **options: Any) -> None:
        if not isinstance(module, FSDPModule):
            module.register_forward_hook(_without_views)
            fully_shard(_upcast(module, device), mesh=mesh, **options)

    half = _gathered_dtype(device, variant)
    policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32, cast_forward_inputs=False)
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    # Tied weights stay with the root.
    for block in [each for each in blocks_of(model) if all(uses[id(weight)] == 1 for weight in each.parameters())]:
        for layer in block.modules():
            # Batch norm's and instance norm's kernels need fp32 weights beside fp32 statistics or inputs.
            if half and isinstance(layer, nn.modules.batchnorm._NormBase) and layer.affine:
                wrap(layer, reshard_after_forward=False)
        wrap(block, mp_policy=policy)
    wrap(model)
    # Or ranks that used different weights would add up gradients that do not belong together.
    if skips_parameters and (reduce_unused := getattr(model, "set_reduce_scatter_unused_params", None)):
        reduce_unused(True)
    if device.target.type == "cpu":
        _suit_gloo(model)
    if hasattr(model, "generate"):  # for a task's eval_step
        register_fsdp_forward_method(model, "generate")
    return model


def _gathered_dtype(device: Device, variant: Variant) -> torch.dtype | None:
    """None on a CPU, whose autocast does not reconcile a layer norm's weights with its input."""
    with device.autocast(variant):
        return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def _suit_gloo(model: nn.Module) -> None:
    """Sums the gradients and then divides: Gloo's own average is missing, or in some versions silently a sum."""
    if torch.__version__ < "2.8":
        _backport_cpu_support()
        return
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)


@cache
def _backport_cpu_support() -> None:
    """What FSDP has had since: a sum, the methods of a CPU's stream, and gathers that autograd takes for no change."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    def copy_out(result: Any, weights: list[Any], group: ProcessGroup) -> None:
        with ExitStack() as stack:
            for gathered in (each for weight in weights for each in weight.all_gather_outputs):
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(gathered))
            _fsdp_collectives.foreach_all_gather_copy_out(result, weights, group)

    vars(_fsdp_param_group)["foreach_all_gather_copy_out"] = copy_out
    vars(_fsdp_collectives)["_get_gradient_divide_factors"] = lambda group, *_: (1.0, float(group.size()))
    for name in ("record_event", "wait_event"):
        setattr(torch.cpu.Stream, name, lambda *_: None)


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP gathers for the backward pass in a hook on each output. An in-place operator on a view would drop it."""
    if not tree_any_only(Tensor, _is_trained_view, output):
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if _is_trained_view(tensor) else tensor, output)


def _is_trained_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor._base is not None


def _upcast(module: nn.Module, device: Device) -> nn.Module:
    """A large model leaves that until each block is sharded, so that the host never holds a copy of it."""
    for weight in module.parameters():
        if dtype := vars(weight).pop("sharded_dtype", None):
            weight.data = weight.data.to(device.target).to(dtype)
    return module
