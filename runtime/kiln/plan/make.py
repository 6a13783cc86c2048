"""Applies every rule."""

from dataclasses import replace

from kiln.machine.record import Machine
from kiln.plan import compiling, cuda_graphs, data_on_device, loading, maths, memory, micro_batch
from kiln.plan.choice import Plan
from kiln.plan.measurements import Measurements
from kiln.plan.situation import Situation
from kiln.settings import Settings


def make_plan(machine: Machine, settings: Settings, measurements: Measurements) -> Plan:
    situation = Situation(machine, settings, measurements)
    compiled = compiling.compile_choice(situation)
    return Plan(
        device=maths.device(situation),
        precision=maths.precision(situation),
        tf32=maths.tf32(situation),
        cudnn_autotune=maths.cudnn_autotune(situation),
        channels_last=maths.channels_last(situation),
        fused_optimizer=maths.fused_optimizer(situation),
        compile=compiled,
        compile_mode=compiling.compile_mode(situation),
        cuda_graphs=cuda_graphs.cuda_graphs(situation, replace(maths.eager_variant(situation), compile=compiled.value)),
        micro_batch_size=micro_batch.micro_batch_size(situation),
        gradient_checkpointing=micro_batch.gradient_checkpointing(situation),
        memory_fraction=memory.memory_fraction(situation),
        allocator=memory.allocator(situation),
        keep_memory=memory.keep_memory(situation),
        threads=loading.threads(situation),
        workers=loading.workers(situation),
        readers=loading.readers(situation),
        data_on_device=data_on_device.data_on_device(situation),
        pixel_cache=loading.pixel_cache(situation),
        prefetch=loading.prefetch(situation),
        shared_memory=loading.shared_memory(situation),
        pin_memory=loading.pin_memory(situation),
        deterministic=maths.deterministic(situation),
    )
