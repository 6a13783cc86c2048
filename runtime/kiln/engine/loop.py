"""The training loop."""

from contextlib import closing

from kiln.data.loader import Loader
from kiln.engine.course import Course
from kiln.engine.evaluation import validate
from kiln.engine.failures import masks_of, require_finite_validation, require_progress
from kiln.engine.learner import Learner
from kiln.engine.logbook import Logbook
from kiln.engine.stopping import Stop


def train(learner: Learner, course: Course, log: Logbook, stop: Stop) -> None:
    device, plan = learner.device, learner.device.plan
    loader = Loader(workers=plan.workers.value, prefetch=plan.prefetch.value, stage=device.stage)
    batches = loader.batches(learner.task.train_set, map(course.order.draws, range(log.steps, course.steps)))
    masks = masks_of(learner.model)

    with stop.deferred(), closing(loader):
        for step, batch in enumerate(log.timed(batches), start=log.steps + 1):
            epoch, lr = course.epoch_of(step), course.lr(step)
            loss = learner.step(batch, lr)
            log.stepped(batch, loss, device, epoch=epoch, lr=lr)
            stop.check()
            if course.ends_epoch(step):
                log.catch_up()
                require_progress(learner.model, log, masks)
                validate(learner, loader, log, stop, epoch=epoch, batch_size=course.order.batch_size)
                require_finite_validation(log)
