import random

import numpy as np
import torch

from kiln.observe.events import Stream
from kiln.plan import Measurements
from kiln.settings import Settings
from kiln.trainer.planner import measure_workload, probe_memory
from kiln.trainer.schedule import make_schedule
from kiln.trainer.trials import calibrate
from tests.runtime.toy import Toy, flat_weights
from tests.runtime.training import CPU


class Restless(Toy):
    """Uses every global RNG."""

    calls = 0

    def forward(self, model, batch):
        self.calls += 1
        return super().forward(model, batch) * random.random() * np.random.random()


def measure(task, model, **asked):
    settings = Settings(**asked)
    schedule = make_schedule(task, settings)
    known = Measurements(workload=measure_workload(task, model, schedule.sampler.batch_indexes(0), schedule.steps))
    known = probe_memory(task, model, schedule.sampler.batch_indexes(0), CPU, settings, known)
    return calibrate(task, model, schedule.sampler.batch_indexes(0), CPU, settings, known, Stream([]))


def random_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def test_trials_leave_weights_statistics_and_random_state_as_they_were():
    task = Restless(stateful=True)
    model = task.build_model()
    weights, state = flat_weights(model), random_state()
    trials = measure(task, model, max_steps=10**9, compile=False).trials
    assert [trial.variant.channels_last for trial in trials] == [True, False]
    assert all(trial.step_seconds > 0 for trial in trials)
    assert torch.equal(flat_weights(model), weights)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert random_state() == state


def test_a_short_run_takes_no_trial_step():
    task = Restless()
    assert measure(task, task.build_model(), max_steps=20).trials == ()
    assert task.calls == 1  # the memory probe
