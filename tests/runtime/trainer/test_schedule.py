import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.settings import Settings
from kiln.trainer.schedule import make_schedule
from tests.runtime.toy import Toy


@pytest.mark.parametrize(
    ("asked", "validated_at"),
    [
        ({}, [3, 6]),
        ({"epochs": 1}, [3]),
        ({"max_steps": 10}, [3, 6, 9, 10]),
        ({"epochs": 2, "max_steps": 4}, [3, 4]),
        ({"epochs": 1, "max_steps": 99}, [3]),
        ({"batch_size": 999}, [1, 2]),
    ],
)
def test_the_length_of_a_run(asked, validated_at):
    schedule = make_schedule(Toy(20), Settings(**asked))
    assert [step for step in range(1, schedule.steps + 1) if schedule.validates_after(step)] == validated_at
    assert schedule.epochs == len(validated_at)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.integers(1, 200), st.floats(0, 1), st.sampled_from(["cosine", "linear", "constant"]))
def test_the_learning_rate_rises_to_its_peak_and_then_never_rises(steps, warmup, decay):
    schedule = make_schedule(Toy(), Settings(max_steps=steps, warmup=warmup, schedule=decay, lr=0.5))
    rates = [schedule.lr(step) for step in range(1, steps + 1)]
    peak = rates.index(0.5)
    assert rates[: peak + 1] == sorted(rates[: peak + 1])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert min(rates) > 0
    assert abs(peak - warmup * steps) <= 1


@pytest.mark.parametrize(("decay", "rate"), [("cosine", 0.1464), ("linear", 0.25), ("constant", 1)])
def test_the_learning_rate_three_quarters_of_the_way(decay, rate):
    schedule = make_schedule(Toy(), Settings(max_steps=100, warmup=0, schedule=decay, lr=1))
    assert schedule.lr(76) == pytest.approx(rate, abs=1e-4)
