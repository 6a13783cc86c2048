"""A dry run: a short course through every part of a run, and an estimate of the whole."""

from dataclasses import replace

import numpy as np

from kiln.engine.course import Course
from kiln.engine.logbook import Logbook

_STEPS = 8
_WARM_STEPS = 2
_VALIDATION_BATCHES = 4


def shortened(course: Course, val_samples: int) -> Course:
    batches = -(-val_samples // course.order.batch_size)
    return replace(
        course, steps=min(_STEPS, course.steps), val_stride=max(1, -(-batches // _VALIDATION_BATCHES)), patience=None
    )


def estimate_seconds(course: Course, log: Logbook, val_samples: int, *, set_up: float) -> float:
    seconds = list(log.step_seconds)
    timed = range(min(_WARM_STEPS, len(seconds) - 1), len(seconds))
    a_step = float(np.mean([seconds[step] for step in timed]))
    if (lengths := course.order.lengths) is not None:  # these few batches may have been short ones, or long
        a_step *= lengths.mean() / np.mean([lengths[draw.index] for step in timed for draw in course.order.draws(step)])
    batches = -(-val_samples // course.order.batch_size)
    validated = len(range(0, batches, shortened(course, val_samples).val_stride))
    a_validation = log.validation_seconds * batches / validated if validated else 0
    return round(set_up + course.steps * a_step + course.epochs * a_validation, 1)
