import pytest
from torch import nn

from kiln.plan import Measurements, make_plan
from kiln.settings import Settings
from kiln.tasks.models.layers import size_of_model
from tests.runtime.training import CPU


@pytest.mark.parametrize(
    ("conv", "channels_last"),
    [
        (nn.Conv2d(3, 8, 1, stride=2), False),
        (nn.Conv2d(3, 8, 1), True),
        (nn.Conv2d(3, 8, 3, stride=2), True),
        (nn.Conv2d(64, 8, 1, stride=2), True),
        (nn.Conv2d(8, 8, 1, stride=2, groups=8), True),
    ],
)
@pytest.mark.parametrize("asked", [None, True])
def test_a_convolution_that_corrupts_memory_in_channels_last_keeps_it_off_on_the_cpu(conv, channels_last, asked):
    plan = make_plan(CPU, Settings(channels_last=asked), Measurements(workload=size_of_model(conv)))
    assert plan.channels_last.value is channels_last
