"""Runs the trials that the plan asks for."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from torch import nn

from kiln.calibrate.untouched import untouched
from kiln.data.batch import Batch
from kiln.data.datasets import as_source
from kiln.data.order import Draw
from kiln.engine.device import Device
from kiln.engine.learner import Learner
from kiln.machine.record import Machine
from kiln.observe.events import Noted
from kiln.observe.stream import Stream
from kiln.plan import Measurements, Trial, Variant, make_plan, next_trial
from kiln.settings import Settings
from kiln.tasks import Task

_FEWEST_STEPS, _MOST_STEPS = 2, 6
_ENOUGH_SECONDS = 2
_LR = 1e-6


def calibrate(
    task: Task,
    model: nn.Module,
    draws: list[Draw],
    machine: Machine,
    settings: Settings,
    known: Measurements,
    stream: Stream,
    before_compiling: Callable[[], None] = lambda: None,
) -> Measurements:
    """Adds to what is `known`. Where no trial can pay, it does nothing."""
    if next_trial(machine, settings, known) is None:
        return known
    device = Device(make_plan(machine, settings, known))
    batch = _first_batch(task, draws, device)
    while variant := next_trial(machine, settings, known):
        if variant.compile:
            before_compiling()
            stream.emit(Noted(message="compiling the model, which may take minutes; --compile off skips it"))
        with untouched(model, device):
            trial = _attempt(task, model, device, variant, batch)
        device.release_cache()
        known = replace(known, trials=(*known.trials, trial))
    return known


def _first_batch(task: Task, draws: list[Draw], device: Device) -> Batch:
    with closing(device.loader()) as loader:
        (batch,) = loader.batches(as_source(task.train_set), [draws])
    return replace(batch, total_weight=batch.total_weight or 1)  # a step with no weight would be skipped


def _attempt(task: Task, model: nn.Module, device: Device, variant: Variant, batch: Batch) -> Trial:
    try:
        learner = Learner(task, model, device, variant, lr=_LR)
        for _ in range(1 + variant.compile):
            _timed_step(learner, batch)
        seconds = [_timed_step(learner, batch) for _ in range(_FEWEST_STEPS)]
        while len(seconds) < _MOST_STEPS and sum(seconds) < _ENOUGH_SECONDS:
            seconds.append(_timed_step(learner, batch))
    except Exception as error:
        if not variant.compile:
            raise
        # If the fault is not the compiler's, the first eager step will show it.
        return Trial(variant=variant, failure=_first_line(getattr(error, "inner_exception", error)))
    return Trial(variant=variant, step_seconds=statistics.median(seconds))


def _timed_step(learner: Learner, batch: Batch) -> float:
    start = time.perf_counter()
    learner.step(batch, _LR)
    learner.device.synchronize()
    return time.perf_counter() - start


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
