"""Scores the model on the validation set, each sample once."""

from kiln.data.loader import Loader
from kiln.data.order import in_sequence
from kiln.engine.learner import Learner
from kiln.engine.logbook import Logbook
from kiln.engine.stopping import Stop
from kiln.errors import InputError
from kiln.tasks import Tensors


def validate(learner: Learner, loader: Loader, log: Logbook, stop: Stop, *, epoch: int, batch_size: int) -> None:
    source = learner.task.val_set
    if not source:
        return
    sums: Tensors = {}
    weight, samples = 0.0, 0
    learner.model.eval()
    for batch in loader.batches(source, in_sequence(len(source), batch_size)):
        sums = {name: sums.get(name, 0) + value for name, value in learner.score(batch).items()}
        weight, samples = weight + batch.total_weight, samples + batch.samples
        log.note_unreadable(batch)
        stop.check()
    learner.model.train()
    if not samples:
        raise InputError("no validation sample could be read.", "see the warnings above for the causes.")
    log.validated({name: total.item() / weight for name, total in sums.items()}, epoch=epoch, samples=samples)
