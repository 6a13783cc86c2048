"""`kiln.get_plan`, `kiln.prepare` and `kiln.scaler`, for a custom training loop."""

import os
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kiln.observe.terminal import plan_table
from kiln.plan import Choice, Measurements, Plan, make_plan
from kiln.plan.across_ranks import merge_plans
from kiln.settings.resolve import settings_from_keywords
from kiln.system import environment
from kiln.trainer.calibration.workload import size_of_model
from kiln.trainer.device import Device, autocast
from kiln.trainer.distributed import init_strategy
from kiln.trainer.setup.session import ready_machine
from kiln.trainer.torch_compile import compile_options

_LEFT_TO_THE_LOOP = (
    "fused_optimizer",
    "micro_batch_size",
    "gradient_checkpointing",
    "shared_memory",
    "readers",
    "cuda_graphs",
)


def get_plan(model: nn.Module, **settings: Any) -> Plan:
    """Runs the start check, then makes the plan, prints it, and applies its process-wide settings, such as TF32.

    Each performance setting is a keyword: `precision="bf16"`. No trial steps are run, so `torch.compile` and
    channels-last stay off unless you pass `compile=True` or `channels_last=True`.
    """
    environment.prepare()
    chosen = settings_from_keywords(settings, os.environ)
    machine = ready_machine(chosen, out=None)
    plan = make_plan(machine, chosen, Measurements(workload=replace(size_of_model(model), read_in_processes=True)))
    if chosen.compile is None and chosen.compile_mode != "max-autotune":
        plan = replace(plan, compile=Choice(False, "a custom loop is not benchmarked; compile=True turns it on"))
    if chosen.channels_last is None and plan.channels_last.value:
        plan = replace(
            plan, channels_last=Choice(False, "it breaks some uses of view(); channels_last=True turns it on")
        )
    strategy = init_strategy(chosen)
    plan = merge_plans(strategy.all_gather(plan, patient=True), strategy.rank)
    Device(plan)
    if strategy.is_global_zero:
        print(plan_table(plan, without=_LEFT_TO_THE_LOOP), flush=True)
    return plan


def prepare(model: nn.Module, plan: Plan) -> nn.Module:
    """Moves the model to the device, and applies the plan's memory format, mixed precision and `torch.compile`.

    Under torchrun it also wraps the model in DDP. The outputs are fp32, so the loss needs no autocast. Create the
    optimizer after this call.
    """
    device = Device(plan)
    if plan.precision.value != "fp32":
        model.forward = partial(_autocast_forward, model, plan)  # a closure would tie a deepcopy to the original
    model = init_strategy().setup_model(model, device, plan.variant, skips_parameters=True)
    options = compile_options(plan.compile_mode.value)
    return cast(nn.Module, torch.compile(model, **options)) if plan.compile.value else model


def scaler(plan: Plan) -> torch.amp.GradScaler:
    """Returns a gradient scaler, which is enabled only if the plan's precision is fp16."""
    return Device(plan).scaler(plan.variant)


def _autocast_forward(model: nn.Module, plan: Plan, /, *arguments: Any, **options: Any) -> Any:
    with autocast(torch.device(plan.device.value), plan.variant):
        return tree_map_only(Tensor, _to_fp32, type(model).forward(model, *arguments, **options))


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
