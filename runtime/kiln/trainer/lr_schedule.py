"""Learning-rate schedules: a linear warmup, and then cosine, linear or no decay."""

import math
from collections.abc import Callable

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1,
}


def learning_rate(step: int, *, steps: int, peak: float, warmup_steps: int, decay: str) -> float:
    """A function of the step (from 1), so there is no scheduler state to save. It is never zero."""
    if step <= warmup_steps:
        return peak * step / warmup_steps
    return peak * _DECAYS[decay]((step - warmup_steps - 1) / (steps - warmup_steps))
