"""The plan and the model's preparation, for a hand-written loop."""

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

_THE_LOOPS_OWN = (
    "fused_optimizer",
    "micro_batch_size",
    "gradient_checkpointing",
    "shared_memory",
    "readers",
    "cuda_graphs",
)


def get_plan(model: nn.Module, **settings: Any) -> Plan:
    """Checks the machine, prints the plan, and sets torch's switches. Each of the plan's flags is a keyword."""
    environment.prepare()
    chosen = settings_from_keywords(settings, os.environ)
    machine = ready_machine(chosen, out=None)
    plan = make_plan(machine, chosen, Measurements(workload=replace(size_of_model(model), read_in_processes=True)))
    if chosen.compile is None and chosen.compile_mode != "max-autotune":
        plan = replace(plan, compile=Choice(False, "a loop of your own is not timed; compile=True turns it on"))
    if chosen.channels_last is None and plan.channels_last.value:
        plan = replace(
            plan, channels_last=Choice(False, "it breaks some uses of view(); channels_last=True turns it on")
        )
    strategy = init_strategy(chosen)
    plan = merge_plans(strategy.all_gather(plan, patient=True), strategy.rank)
    Device(plan)
    if strategy.is_global_zero:
        print(plan_table(plan, without=_THE_LOOPS_OWN), flush=True)
    return plan


def prepare(model: nn.Module, plan: Plan) -> nn.Module:
    """On the device, in the plan's layout and precision, compiled if asked for, and in DDP under torchrun.

    Its outputs are fp32, so a loss needs no autocast. Make the optimiser afterwards.
    """
    device = Device(plan)
    if plan.precision.value != "fp32":
        model.forward = partial(_in_precision, model, plan)  # a closure would tie a deepcopy to the original
    model = init_strategy().setup_model(model, device, plan.variant, skips_parameters=True)
    options = compile_options(plan.compile_mode.value)
    return cast(nn.Module, torch.compile(model, **options)) if plan.compile.value else model


def scaler(plan: Plan) -> torch.amp.GradScaler:
    """It does nothing unless the precision is fp16."""
    return Device(plan).scaler(plan.variant)


def _in_precision(model: nn.Module, plan: Plan, /, *arguments: Any, **options: Any) -> Any:
    with autocast(torch.device(plan.device.value), plan.variant):
        return tree_map_only(Tensor, _widened, type(model).forward(model, *arguments, **options))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
