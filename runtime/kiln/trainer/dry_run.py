"""A dry run: a few steps that exercise every part of a run, and an estimate of the full run's time."""

import math
from dataclasses import replace

import numpy as np

from kiln.plan import Plan
from kiln.trainer.metrics_logger import MetricsLogger
from kiln.trainer.results.bottleneck import bottleneck_of
from kiln.trainer.schedule import TrainSchedule

_STEPS = 8
_WARM_STEPS = 2
_VALIDATION_BATCHES = 4


def shortened(schedule: TrainSchedule, val_samples: int, steps: int | None) -> TrainSchedule:
    stride = max(1, -(-val_samples // (schedule.sampler.batch_size * _VALIDATION_BATCHES)))
    return replace(
        schedule, steps=min(steps or _STEPS, schedule.steps), is_dry_run=True, val_stride=stride, patience=None
    )


def estimates(
    schedule: TrainSchedule, short: TrainSchedule, log: MetricsLogger, val_samples: int, plan: Plan, *, set_up: float
) -> dict[str, object]:
    timed = range(max(min(_WARM_STEPS, short.steps - 1), short.steps - len(log.step_seconds)), short.steps)
    per_step = float(np.mean(list(log.step_seconds)[-len(timed) :]))
    of_whole_run = {}
    if plan.data_on_device.value:  # these steps waited for decoding, as only those of the first epoch will
        waited = float(np.mean(list(log.wait_seconds)[-len(timed) :]))
        wait_per_step = waited * min(1, schedule.sampler.steps_per_epoch / schedule.steps)
        per_step += wait_per_step - waited
        of_whole_run["limit"] = bottleneck_of(plan, wait_per_step / per_step)
    if (lengths := schedule.sampler.lengths) is not None:  # these few batches may have been short ones, or long
        per_step *= lengths.mean() / np.mean([lengths[schedule.sampler.batch_indexes(step).indexes] for step in timed])
    batches = -(-val_samples // schedule.sampler.batch_size)
    per_validation = log.validation_seconds * batches / max(1, len(range(0, batches, short.val_stride)))
    validations = max(schedule.validations, math.ceil(schedule.steps * per_step / schedule.eval_seconds))
    return {
        "samples_per_second": round(schedule.sampler.batch_size / per_step, 2),
        "estimated_seconds": round(set_up + schedule.steps * per_step + validations * per_validation, 1),
        **of_whole_run,
    }
