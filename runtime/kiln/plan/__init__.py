"""Pure: (Machine, Settings, Measurements) → Plan, each choice with its reason."""

from dataclasses import replace

from kiln.plan import compute, data_loading, memory
from kiln.plan.compute import compile_choice, compile_mode, cuda_graphs, next_trial
from kiln.plan.inputs import Choice, Measurements, MicroBatchConfig, Plan, PlanInputs, Probe, Trial, Variant, Workload
from kiln.plan.memory import data_on_device, gradient_checkpointing, micro_batch_size, next_probe, packing
from kiln.settings import Settings
from kiln.system.machine import Machine

__all__ = [
    "Choice",
    "Measurements",
    "MicroBatchConfig",
    "Plan",
    "Probe",
    "Trial",
    "Variant",
    "Workload",
    "make_plan",
    "next_probe",
    "next_trial",
]


def make_plan(machine: Machine, settings: Settings, measurements: Measurements) -> Plan:
    inputs = PlanInputs(machine, settings, measurements)
    compiled = compile_choice(inputs)
    return Plan(
        device=compute.device(inputs),
        precision=compute.precision(inputs),
        tf32=compute.tf32(inputs),
        cudnn_autotune=compute.cudnn_autotune(inputs),
        channels_last=compute.channels_last(inputs),
        fused_optimizer=compute.fused_optimizer(inputs),
        compile=compiled,
        compile_mode=compile_mode(inputs),
        cuda_graphs=cuda_graphs(inputs, replace(compute.eager_variant(inputs), compile=compiled.value)),
        packing=packing(inputs),
        micro_batch_size=micro_batch_size(inputs),
        gradient_checkpointing=gradient_checkpointing(inputs),
        memory_fraction=memory.memory_fraction(inputs),
        allocator=memory.allocator(inputs),
        keep_memory=memory.keep_memory(inputs),
        threads=data_loading.threads(inputs),
        workers=data_loading.workers(inputs),
        readers=data_loading.readers(inputs),
        data_on_device=data_on_device(inputs),
        pixel_cache=data_loading.pixel_cache(inputs),
        prefetch=data_loading.prefetch(inputs),
        shared_memory=data_loading.shared_memory(inputs),
        pin_memory=data_loading.pin_memory(inputs),
        deterministic=compute.deterministic(inputs),
    )
