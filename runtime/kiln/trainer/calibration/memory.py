"""Runs the memory probes that the plan asks for, on the longest samples."""

from dataclasses import replace

import numpy as np
from torch import nn

from kiln.data.loading.batch import Batch
from kiln.data.loading.loader import read_batch
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.loading.source import lengths_of
from kiln.plan import Measurements, MicroBatchConfig, Probe, make_plan, next_probe
from kiln.settings import Settings
from kiln.system.machine.info import Machine
from kiln.tasks import Task
from kiln.tasks.causal_lm.task import LanguageModelTask
from kiln.tasks.task import overrides, source_of
from kiln.trainer.calibration.preserve_state import preserve_state
from kiln.trainer.device import Device
from kiln.trainer.engine import Engine
from kiln.trainer.failures import is_out_of_memory, needs_two_samples
from kiln.trainer.peak_memory import peak_bytes


def probe_memory(
    task: Task, model: nn.Module, draws: BatchIndexes, machine: Machine, settings: Settings, known: Measurements
) -> Measurements:
    """Adds to what is `known`. `draws` is a batch to take samples from, where their lengths are alike or unknown."""
    if settings.fsdp:
        return _estimated(task, machine, settings, known)
    splits_for_mean = overrides(task, "loss_weights")
    while load := next_probe(machine, settings, known):
        device = Device(make_plan(machine, settings, known))
        with preserve_state(model, device):
            peak = _peak_of(task, model, device, load, _longest(task, draws, load.samples), settings)
        device.release_cache()
        if peak is not None:
            peak += _unprobed_bytes(model, machine, settings, accumulates=load.samples < len(draws) or splits_for_mean)
        known = replace(known, probes=(*known.probes, Probe(load=load, peak_bytes=peak)))
    return known


def _estimated(task: Task, machine: Machine, settings: Settings, known: Measurements) -> Measurements:
    """A model that needs sharding cannot be tried on one GPU, and a rank that ran out of memory would stop all."""
    estimate = task.estimate_peak if isinstance(task, LanguageModelTask) else None
    while estimate and (load := next_probe(machine, settings, known)):
        peak = estimate(load.samples * task.train_set.packing.longest_sample, checkpointing=load.checkpointing)
        known = replace(known, probes=(*known.probes, Probe(load=load, peak_bytes=peak)))
    return known


def _unprobed_bytes(model: nn.Module, machine: Machine, settings: Settings, *, accumulates: bool) -> int:
    """A probe has no moving average, and no DDP, whose buckets lie beside the gradients until the last micro-batch."""
    copies = bool(settings.ema) + (machine.ranks > 1 and accumulates)
    return copies * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)


def _longest(task: Task, draws: BatchIndexes, count: int) -> Batch:
    source = source_of(task, task.train_set)
    if (lengths := lengths_of(source)) is not None:
        draws = replace(draws[np.zeros(count, int)], indexes=np.full(count, np.argmax(lengths)))
    batch = read_batch(source, draws[:count])
    return replace(batch, total_weight=batch.total_weight or 1)  # a step with no weight would be skipped


def _peak_of(
    task: Task, model: nn.Module, device: Device, load: MicroBatchConfig, batch: Batch, settings: Settings
) -> int | None:
    try:
        eager = replace(device.plan.variant, compile=False)
        engine = Engine(task, model, device, eager, lr=1e-9, optimizer=settings.optimizer, load=load)
        return peak_bytes(engine, batch)
    except (RuntimeError, MemoryError, ValueError) as error:
        if is_out_of_memory(error) or needs_two_samples(error):
            return None
        raise
