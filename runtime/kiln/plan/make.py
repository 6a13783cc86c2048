"""Applies every rule."""

from dataclasses import replace

from kiln.plan import compute, cuda_graphs, data_loading, data_on_device, memory, micro_batch, packing, torch_compile
from kiln.plan.choice import Plan
from kiln.plan.inputs import PlanInputs
from kiln.plan.measurements import Measurements
from kiln.settings import Settings
from kiln.system.machine.info import Machine


def make_plan(machine: Machine, settings: Settings, measurements: Measurements) -> Plan:
    inputs = PlanInputs(machine, settings, measurements)
    compiled = torch_compile.compile_choice(inputs)
    return Plan(
        device=compute.device(inputs),
        precision=compute.precision(inputs),
        tf32=compute.tf32(inputs),
        cudnn_autotune=compute.cudnn_autotune(inputs),
        channels_last=compute.channels_last(inputs),
        fused_optimizer=compute.fused_optimizer(inputs),
        compile=compiled,
        compile_mode=torch_compile.compile_mode(inputs),
        cuda_graphs=cuda_graphs.cuda_graphs(inputs, replace(compute.eager_variant(inputs), compile=compiled.value)),
        packing=packing.packing(inputs),
        micro_batch_size=micro_batch.micro_batch_size(inputs),
        gradient_checkpointing=micro_batch.gradient_checkpointing(inputs),
        memory_fraction=memory.memory_fraction(inputs),
        allocator=memory.allocator(inputs),
        keep_memory=memory.keep_memory(inputs),
        threads=data_loading.threads(inputs),
        workers=data_loading.workers(inputs),
        readers=data_loading.readers(inputs),
        data_on_device=data_on_device.data_on_device(inputs),
        pixel_cache=data_loading.pixel_cache(inputs),
        prefetch=data_loading.prefetch(inputs),
        shared_memory=data_loading.shared_memory(inputs),
        pin_memory=data_loading.pin_memory(inputs),
        deterministic=compute.deterministic(inputs),
    )
