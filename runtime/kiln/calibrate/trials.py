"""Runs the trials that the plan asks for."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

from torch import nn

from kiln.calibrate.graph_trial import compare_with_eager, replay_obstacle
from kiln.calibrate.untouched import untouched
from kiln.data.batch import Batch
from kiln.data.datasets import as_source
from kiln.data.order import Draws
from kiln.engine.device import Device
from kiln.engine.failures import first_line, is_from_cuda
from kiln.engine.learner import Learner
from kiln.errors import CudaGraphsFailed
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
    draws: Draws,
    machine: Machine,
    settings: Settings,
    known: Measurements,
    stream: Stream,
    before_compiling: Callable[[], None] = lambda: None,
    while_capturing: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Measurements:
    """Adds to what is `known`. Where no trial can pay, it does nothing."""
    if next_trial(machine, settings, known) is None:
        return known
    device = Device(make_plan(machine, settings, known))
    batch = _first_batch(task, draws, device)
    while variant := next_trial(machine, settings, known):
        device = Device(make_plan(machine, settings, known))
        if variant.cuda_graphs:
            with while_capturing():
                trial = _graph_trial(task, model, device, variant, batch)
        else:
            if variant.compile:
                before_compiling()
                stream.emit(Noted(message="compiling the model, which may take minutes; --compile off skips it"))
            with untouched(model, device):
                trial = _attempt(task, model, device, variant, batch)
        device.release_cache()
        known = replace(known, trials=(*known.trials, trial))
    return known


def step_seconds(learner: Learner, batch: Batch) -> float:
    """Of a learner that is warmed up."""
    seconds = [_timed_step(learner, batch) for _ in range(_FEWEST_STEPS)]
    while len(seconds) < _MOST_STEPS and sum(seconds) < _ENOUGH_SECONDS:
        seconds.append(_timed_step(learner, batch))
    return statistics.median(seconds)


def _first_batch(task: Task, draws: Draws, device: Device) -> Batch:
    with closing(device.loader()) as loader:
        (batch,) = loader.batches(as_source(task.train_set), [draws])
    return replace(batch, total_weight=batch.total_weight or 1)  # a step with no weight would be skipped


def _attempt(task: Task, model: nn.Module, device: Device, variant: Variant, batch: Batch) -> Trial:
    try:
        learner = Learner(task, model, device, variant, lr=_LR)
        warm_up = [_timed_step(learner, batch) for _ in range(1 + variant.compile)]
        seconds = step_seconds(learner, batch)
    except Exception as error:
        if not variant.compile:
            raise
        # If the fault is not the compiler's, the first eager step will show it.
        return Trial(variant=variant, failure=first_line(getattr(error, "inner_exception", error)))
    compiling = max(0, sum(warm_up) - len(warm_up) * seconds) if variant.compile else None
    return Trial(variant=variant, step_seconds=seconds, compile_seconds=compiling)


def _graph_trial(task: Task, model: nn.Module, device: Device, variant: Variant, batch: Batch) -> Trial:
    times: list[float] = []
    try:
        failure = replay_obstacle(task, model, device, variant, batch)
        if not failure:
            _, failure = compare_with_eager(
                task, model, device, variant, batch, lambda learner: times.append(step_seconds(learner, batch))
            )
    except Exception as error:
        # Putting the weights back may have failed in its turn.
        if fatal := next((each for each in _chain(error) if isinstance(each, CudaGraphsFailed)), None):
            raise fatal from None
        if is_from_cuda(error):  # most of them last as long as the process
            raise CudaGraphsFailed(first_line(error)) from None
        failure = first_line(error)
    return Trial(variant=variant, failure=failure, step_seconds=None if failure else times[0])


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _timed_step(learner: Learner, batch: Batch) -> float:
    start = time.perf_counter()
    learner.step(batch, _LR)
    learner.device.synchronize()
    return time.perf_counter() - start
