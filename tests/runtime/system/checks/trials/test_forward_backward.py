import math

import pytest
import torch

from kiln.system.checks.gpu import TOLERANCE, PassResult, check_pass
from kiln.system.checks.trials import difference, forward_backward, step
from tests.runtime.system.checks.support import machine


@pytest.fixture(autouse=True)
def keep_random_state():
    with torch.random.fork_rng(devices=[]):
        yield


def test_the_cpu_agrees_up_to_rounding_and_one_failure_spares_the_rest():
    absent, healthy = forward_backward(["cuda:99", "cpu"])["outcomes"]
    assert absent["error"]
    assert 0 < healthy["difference"] < 1e-5


def test_precision_as_low_as_tf32s_is_tolerated():
    def ten_bits(network):
        for parameter in network.parameters():
            parameter.data = parameter.data.half().float()
        return lambda images: network(images.half().float())

    assert 1e-5 < difference(step("cpu", wrap=ten_bits), step("cpu", torch.float64)) < TOLERANCE / 5


@pytest.mark.parametrize("factor", [1.05, 0.0, math.nan])
def test_one_wrong_gradient_is_an_error(factor):
    def faulty(network):
        network[0].weight.register_hook(lambda gradient: gradient * factor)
        return network

    outcome = PassResult(difference(step("cpu", wrap=faulty), step("cpu", torch.float64)))
    finding = check_pass("cuda:0", outcome, machine())
    assert finding.level == "error"
    assert "wrong numbers" in finding.cause
