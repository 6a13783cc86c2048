from types import SimpleNamespace

import torch

from kiln.observe.events import Stream
from kiln.trainer.device import AsyncScalar
from kiln.trainer.progress import MetricsLogger
from tests.runtime.toy import Points, whole
from tests.runtime.training import Recorder


class BusyGpu:
    """Stands in for a GPU that is behind the host, which a CPU never is."""

    def __init__(self):
        self.finished, self.waits = False, 0

    def download(self, scalar):
        return AsyncScalar(scalar, SimpleNamespace(query=lambda: self.finished, synchronize=self.wait))

    def wait(self):
        self.waits += not self.finished


def test_a_step_is_logged_when_its_loss_arrives_and_never_waited_for():
    heard, gpu = Recorder(), BusyGpu()
    log = MetricsLogger(Stream([heard]))

    def step(loss):
        log.log_step(whole(Points(4)), torch.tensor(loss), gpu, epoch=1, lr=0.1)
        return [(event.step, event.loss) for event in heard.events]

    assert step(3.0) == step(2.0) == []
    gpu.finished = True
    assert step(1.0) == [(1, 3.0), (2, 2.0), (3, 1.0)]
    gpu.finished = False
    assert len(step(0.5)) == 3
    assert gpu.waits == 0
    log.catch_up()
    assert (heard.events[-1].loss, gpu.waits) == (0.5, 1)
