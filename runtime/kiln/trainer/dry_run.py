"""A dry run: a short course through every part of a run, and an estimate of the whole."""

from dataclasses import replace

import numpy as np

from kiln.plan import Plan
from kiln.trainer.metrics_logger import Logbook
from kiln.trainer.results.bottleneck import limit_of
from kiln.trainer.schedule import Course

_STEPS = 8
_WARM_STEPS = 2
_VALIDATION_BATCHES = 4


def shortened(course: Course, val_samples: int, steps: int | None) -> Course:
    stride = max(1, -(-val_samples // (course.order.batch_size * _VALIDATION_BATCHES)))
    return replace(course, steps=min(steps or _STEPS, course.steps), val_stride=stride, patience=None)


def estimates(
    course: Course, short: Course, log: Logbook, val_samples: int, plan: Plan, *, set_up: float
) -> dict[str, object]:
    timed = range(max(min(_WARM_STEPS, short.steps - 1), short.steps - len(log.step_seconds)), short.steps)
    a_step = float(np.mean(list(log.step_seconds)[-len(timed) :]))
    of_whole_run = {}
    if plan.data_on_device.value:  # these steps waited for decoding, as only those of the first epoch will
        waited = float(np.mean(list(log.wait_seconds)[-len(timed) :]))
        a_wait = waited * min(1, course.order.steps_per_epoch / course.steps)
        a_step += a_wait - waited
        of_whole_run["limit"] = limit_of(plan, a_wait / a_step)
    if (lengths := course.order.lengths) is not None:  # these few batches may have been short ones, or long
        a_step *= lengths.mean() / np.mean([lengths[course.order.draws(step).indexes] for step in timed])
    batches = -(-val_samples // course.order.batch_size)
    a_validation = log.validation_seconds * batches / max(1, len(range(0, batches, short.val_stride)))
    return {
        "samples_per_second": round(course.order.batch_size / a_step, 2),
        "estimated_seconds": round(set_up + course.steps * a_step + course.epochs * a_validation, 1),
        **of_whole_run,
    }
