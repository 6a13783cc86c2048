"""A card that has nothing to do."""

from dataclasses import dataclass, field
from statistics import fmean

from kiln.observe.events import Warned

_LEAST_SECONDS, _LEAST_STEPS = 10, 30
_WAITING = 0.3
_BUSY, _IDLE = 0.85, 0.3


@dataclass
class Stretch:
    """Some training steps, without the validations between them."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    utilizations: list[float] = field(default_factory=list)

    @property
    def is_long_enough(self) -> bool:
        return self.steps >= _LEAST_STEPS and self.seconds >= _LEAST_SECONDS


def idle_gpu_warning(stretch: Stretch, *, on_card: bool, more_data: str) -> Warned | None:
    """`more_data` is the advice for a loop that waits."""
    waiting = min(1, stretch.waited / stretch.seconds)
    busy = fmean(stretch.utilizations) if stretch.utilizations else None
    span = f"of the last {stretch.seconds:.0f} s"
    # The loop runs ahead of the card, so it can wait while the card still has work.
    if waiting > _WAITING and (busy is None or busy < _BUSY):
        cause = f"the {'GPU' if on_card else 'CPU'} is starved: the loop waited for data {waiting:.0%} {span}."
        return Warned(cause=cause, fix=f"{more_data}.")
    if busy is not None and busy < _IDLE:
        cause = f"the GPU is starved: it worked {busy:.0%} {span}, although the data came in time."
        return Warned(cause=cause, fix="raise --batch-size, take `.item()` and `.cpu()` out of the step, or rent less.")
    return None
