"""The training loop."""

from contextlib import closing

from kiln.data.loading.datasets import as_source
from kiln.data.loading.loader import Loader
from kiln.data.loading.sampler import share_of
from kiln.data.loading.seeds import seed_from
from kiln.errors import InputError
from kiln.trainer.checkpoint_manager import Keeper
from kiln.trainer.coordinator import Huddle
from kiln.trainer.engine import Learner
from kiln.trainer.evaluation import validate
from kiln.trainer.metrics_logger import Logbook
from kiln.trainer.plan_changes import PlanChanges
from kiln.trainer.schedule import Course

_TRAINING, _VALIDATION = 1, 2


def train(learner: Learner, course: Course, log: Logbook, keeper: Keeper, huddle: Huddle, changes: PlanChanges) -> None:
    device, team, progress = learner.device, learner.team, log.progress
    steps = (share_of(course.order.draws(step), team.rank, team.size) for step in range(progress.steps, course.steps))
    loader, source = device.loader(), as_source(learner.task.train_set)

    with closing(loader), closing(loader.batches(source, steps, changes.reader_trial())) as batches:
        if progress.steps > progress.validated_step and course.ends_epoch(progress.steps):
            _end_epoch(learner, course, loader, log, keeper, huddle)  # the run was stopped before this validation
        for step, batch in enumerate(log.timed(batches), start=progress.steps + 1):
            if course.has_given_up(progress.validations_since_best):
                return
            # With a seed for each step, a checkpoint needs no generator's state, and holds on any device.
            device.seed(seed_from(_TRAINING, course.order.seed, step, team.rank))
            batch, lr = huddle.over(batch), course.lr(step)
            loss = learner.step(batch, lr)
            log.stepped(batch, loss, device, epoch=course.epoch_of(step), lr=lr)
            changes.note(step)
            if course.ends_epoch(step):
                _end_epoch(learner, course, loader, log, keeper, huddle)
            elif huddle.wants_to_save:
                keeper.save()


def _end_epoch(learner: Learner, course: Course, loader: Loader, log: Logbook, keeper: Keeper, huddle: Huddle) -> None:
    progress, is_due, score = log.progress, huddle.wants_to_save, None
    keeper.require_healthy()
    if not progress.samples:
        raise InputError("no training sample could be read.", "see the warnings above for the causes.")
    if learner.task.val_set is not None and len(learner.task.val_set):
        learner.device.seed(seed_from(_VALIDATION, course.order.seed, progress.steps, learner.team.rank))
        score = validate(learner, course, loader, log, huddle)
    is_best = score is not None and not progress.validations_since_best
    is_last = progress.steps == course.steps or course.has_given_up(progress.validations_since_best)
    if is_due or is_best or is_last:
        keeper.save(score)
