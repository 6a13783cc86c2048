"""Detects a starved GPU: a data loading bottleneck, or low utilization."""

from dataclasses import dataclass, field
from statistics import fmean

from kiln.observe.events import Warned
from kiln.system.machine.usage import GpuUsage

_LEAST_SECONDS, _LEAST_STEPS = 10, 30
_WAITING = 0.3
_SECONDS_FROM_OUTSIDE = 60
_UNUSED = 0.02
_BUSY, _IDLE = 0.85, 0.3


@dataclass
class StepWindow:
    """A window of training steps, excluding the validations between them."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    utilizations: list[float] = field(default_factory=list)

    @property
    def is_long_enough(self) -> bool:
        return self.steps >= _LEAST_STEPS and self.seconds >= _LEAST_SECONDS


def idle_gpu_warning(window: StepWindow, *, on_gpu: bool, more_data: str) -> Warned | None:
    """`more_data` is the fix for a data loading bottleneck."""
    waiting = min(1, window.waited / window.seconds)
    busy = fmean(window.utilizations) if window.utilizations else None
    span = f"of the last {window.seconds:.0f} s"
    # The loop runs ahead of the GPU, so it can wait for data while the GPU is still busy.
    if waiting > _WAITING and (busy is None or busy < _BUSY):
        cause = f"the {'GPU' if on_gpu else 'CPU'} is starved: the loop waited for data {waiting:.0%} {span}."
        return Warned(cause=cause, fix=f"{more_data}.")
    if busy is not None and busy < _IDLE:
        cause = f"the GPU is starved: it was busy {busy:.0%} {span}, although data loading kept up."
        fix = "raise --batch-size, remove `.item()` and `.cpu()` from the training step, or rent a smaller GPU."
        return Warned(cause=cause, fix=fix)
    return None


class GpuWindow:
    """The utilization of a command's GPUs, which is all that can be seen of it from outside."""

    def __init__(self, began: float) -> None:
        self._began, self.seconds = began, 0.0
        self.utilizations: dict[int, list[float]] = {}

    def add(self, now: float, gpus: tuple[GpuUsage, ...]) -> None:
        self.seconds = now - self._began
        for gpu in gpus:
            if gpu.utilization is not None:
                self.utilizations.setdefault(gpu.index, []).append(gpu.utilization)

    @property
    def is_long_enough(self) -> bool:
        return self.seconds >= _SECONDS_FROM_OUTSIDE


def unused_gpu_warning(window: GpuWindow) -> Warned | None:
    busy = {index: fmean(readings) for index, readings in window.utilizations.items()}
    most, span = max(busy.values(), default=1), f"the last {window.seconds:.0f} s"
    if most < _UNUSED:
        fix = "unless it is still downloading or preparing data, check that it moves its model to the GPU."
        return Warned(cause=f"the GPU is idle: the command has not used it in {span}.", fix=fix)
    if most < _IDLE:
        fix = "give the DataLoader more workers, raise the batch size, or rent a smaller GPU."
        return Warned(cause=f"the GPU is starved: it was busy {most:.0%} of {span}.", fix=fix)
    if idle := [str(index) for index, share in busy.items() if share < _UNUSED]:
        cause = f"{len(idle)} of {len(busy)} GPUs ({', '.join(idle)}) were idle for {span}."
        return Warned(cause=cause, fix="start one process per GPU, as --torchrun does, or rent fewer GPUs.")
    return None
