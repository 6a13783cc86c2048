import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.data.order import Order, in_sequence
from kiln.data.split import hold_out

quick = settings(derandomize=True, max_examples=60, deadline=None)


@quick
@given(st.integers(1, 90), st.integers(1, 40), st.integers(0, 2**32 - 1), st.integers(0, 3))
def test_an_epoch_counts_each_sample_once_in_full_batches(samples, batch_size, seed, epoch):
    order = Order(samples=samples, batch_size=batch_size, seed=seed)
    steps = [order.draws(epoch * order.steps_per_epoch + step) for step in range(order.steps_per_epoch)]
    assert sorted(draw.index for draws in steps for draw in draws if not draw.padding) == list(range(samples))
    assert all(len(draws) == batch_size and not draws[0].padding for draws in steps)
    assert [draw.index for draws in in_sequence(samples, batch_size) for draw in draws] == list(range(samples))


def test_order_and_randomness_follow_from_seed_epoch_and_position():
    def seen(seed, step, batch_size=50):
        draws = Order(samples=50, batch_size=batch_size, seed=seed).draws(step)
        return [draw.index for draw in draws], [draw.rng().random() for draw in draws]

    first = seen(0, 0)
    assert len(set(first[1])) == 50
    for other in seen(1, 0), seen(0, 1):
        assert other[0] != first[0]
        assert not set(other[1]) & set(first[1])
    assert seen(0, 3, batch_size=10) == (first[0][30:40], first[1][30:40])


@quick
@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(0, 99))
def test_the_split_is_stratified_and_loses_nothing(sizes, seed):
    labels = np.repeat(range(len(sizes)), sizes)
    train, val = hold_out(labels, 0.1, seed)
    assert sorted([*train, *val]) == list(range(len(labels)))
    assert np.array_equal(val, hold_out(labels, 0.1, seed)[1])
    for label, size in enumerate(sizes):
        held = (labels[val] == label).sum()
        assert abs(held - size / 10) < 1
        assert (held > 0) == (size > 1)
