"""Runs the trials that the plan asks for."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

from torch import nn

from kiln.data.loading.batch import Batch
from kiln.data.loading.sampler import BatchIndexes
from kiln.errors import CudaGraphsFailed
from kiln.observe.events import Noted
from kiln.observe.stream import Stream
from kiln.plan import Measurements, Trial, Variant, make_plan, next_trial
from kiln.settings import Settings
from kiln.system.machine.info import Machine
from kiln.tasks import Task
from kiln.tasks.models.failures import first_line
from kiln.tasks.task import source_of
from kiln.trainer.calibration.cuda_graph_trial import GraphResult, TrialSteps, try_graph
from kiln.trainer.calibration.preserve_state import preserve_state
from kiln.trainer.calibration.timing import step_seconds, timed_step
from kiln.trainer.device import Device
from kiln.trainer.failures import is_from_cuda
from kiln.trainer.schedule import max_grad_norm_of


def calibrate(
    task: Task,
    model: nn.Module,
    draws: BatchIndexes,
    machine: Machine,
    settings: Settings,
    known: Measurements,
    stream: Stream,
    before_compiling: Callable[[], None] = lambda: None,
    while_capturing: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Measurements:
    """Adds to what is `known`. Does nothing if no trial is worth its time."""
    if next_trial(machine, settings, known) is None:
        return known
    device = Device(make_plan(machine, settings, known))
    batch = _first_batch(task, draws, device)
    while variant := next_trial(machine, settings, known):
        device = Device(make_plan(machine, settings, known))
        steps = TrialSteps(task, model, device, batch, max_grad_norm_of(task, settings), settings.optimizer)
        if variant.cuda_graphs:
            with while_capturing():
                trial = _graph_trial(steps, variant)
        else:
            if variant.compile:
                before_compiling()
                stream.emit(Noted(message="compiling the model, which may take minutes; --compile off skips it"))
            with preserve_state(model, device):
                trial = _attempt(steps, variant)
        device.release_cache()
        known = replace(known, trials=(*known.trials, trial))
    return known


def _first_batch(task: Task, draws: BatchIndexes, device: Device) -> Batch:
    with closing(device.loader()) as loader:
        (batch,) = loader.batches(source_of(task, task.train_set), [draws])
    return replace(batch, total_weight=batch.total_weight or 1)  # a step with no weight would be skipped


def _attempt(steps: TrialSteps, variant: Variant) -> Trial:
    try:
        engine = steps.engine(variant)
        warm_up = [timed_step(engine, steps.batch) for _ in range(1 + variant.compile)]
        seconds = step_seconds(engine, steps.batch)
    except Exception as error:
        if not variant.compile:
            raise
        # If the fault is not the compiler's, the first eager step will show it.
        return Trial(variant=variant, failure=first_line(getattr(error, "inner_exception", error)))
    compiling = max(0, sum(warm_up) - len(warm_up) * seconds) if variant.compile else None
    return Trial(variant=variant, step_seconds=seconds, compile_seconds=compiling)


def _graph_trial(steps: TrialSteps, variant: Variant) -> Trial:
    try:
        result = try_graph(steps, variant)
    except Exception as error:
        # Restoring the weights may have failed too, and hidden the first error.
        if fatal := next((each for each in _chain(error) if isinstance(each, CudaGraphsFailed)), None):
            raise fatal from None
        if is_from_cuda(error):  # most CUDA errors persist until the process exits
            raise CudaGraphsFailed(first_line(error)) from None
        result = GraphResult(failure=first_line(error))
    return Trial(variant=variant, failure=result.failure, step_seconds=None if result.failure else result.step_seconds)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
