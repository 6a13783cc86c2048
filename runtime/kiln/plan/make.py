"""Applies every rule."""

from dataclasses import replace

from kiln.plan import compute, cuda_graphs, data_loading, data_on_device, memory, micro_batch, torch_compile
from kiln.plan.choice import Plan
from kiln.plan.inputs import Situation
from kiln.plan.measurements import Measurements
from kiln.settings import Settings
from kiln.system.machine.info import Machine


def make_plan(machine: Machine, settings: Settings, measurements: Measurements) -> Plan:
    situation = Situation(machine, settings, measurements)
    compiled = torch_compile.compile_choice(situation)
    return Plan(
        device=compute.device(situation),
        precision=compute.precision(situation),
        tf32=compute.tf32(situation),
        cudnn_autotune=compute.cudnn_autotune(situation),
        channels_last=compute.channels_last(situation),
        fused_optimizer=compute.fused_optimizer(situation),
        compile=compiled,
        compile_mode=torch_compile.compile_mode(situation),
        cuda_graphs=cuda_graphs.cuda_graphs(
            situation, replace(compute.eager_variant(situation), compile=compiled.value)
        ),
        micro_batch_size=micro_batch.micro_batch_size(situation),
        gradient_checkpointing=micro_batch.gradient_checkpointing(situation),
        memory_fraction=memory.memory_fraction(situation),
        allocator=memory.allocator(situation),
        keep_memory=memory.keep_memory(situation),
        threads=data_loading.threads(situation),
        workers=data_loading.workers(situation),
        readers=data_loading.readers(situation),
        data_on_device=data_on_device.data_on_device(situation),
        pixel_cache=data_loading.pixel_cache(situation),
        prefetch=data_loading.prefetch(situation),
        shared_memory=data_loading.shared_memory(situation),
        pin_memory=data_loading.pin_memory(situation),
        deterministic=compute.deterministic(situation),
    )
