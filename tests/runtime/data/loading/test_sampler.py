import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.data.sampler import BatchSampler, sequential_batches, shard_for_rank
from kiln.data.splits import hold_out

quick = settings(derandomize=True, max_examples=60, deadline=None)


@quick
@given(st.integers(1, 90), st.integers(1, 40), st.integers(0, 2**32 - 1), st.integers(0, 3))
def test_an_epoch_counts_each_sample_once_in_full_batches(samples, batch_size, seed, epoch):
    sampler = BatchSampler(samples=samples, batch_size=batch_size, seed=seed)
    steps = [sampler.batch_indexes(epoch * sampler.steps_per_epoch + step) for step in range(sampler.steps_per_epoch)]
    assert sorted(
        sample_index.index for sampled in steps for sample_index in sampled if not sample_index.padding
    ) == list(range(samples))
    assert all(len(sampled) == batch_size and not sampled.padding[0] for sampled in steps)
    assert [
        sample_index.index for sampled in sequential_batches(samples, batch_size) for sample_index in sampled
    ] == list(range(samples))


def test_order_and_randomness_follow_from_seed_epoch_and_position():
    def seen(seed, step, batch_size=50):
        sampled = BatchSampler(samples=50, batch_size=batch_size, seed=seed).batch_indexes(step)
        return [sample_index.index for sample_index in sampled], [
            sample_index.rng().random() for sample_index in sampled
        ]

    first = seen(0, 0)
    assert len(set(first[1])) == 50
    for other in seen(1, 0), seen(0, 1):
        assert other[0] != first[0]
        assert not set(other[1]) & set(first[1])
    assert seen(0, 3, batch_size=10) == (first[0][30:40], first[1][30:40])


@quick
@given(st.integers(1, 40), st.integers(1, 5), st.integers(0, 2**32 - 1), st.integers(0, 9))
def test_a_samples_random_numbers_depend_on_neither_the_batch_size_nor_the_ranks(batch_size, ranks, seed, step):
    sampler = BatchSampler(samples=400, batch_size=batch_size, seed=seed)
    epoch = BatchSampler(samples=400, batch_size=400, seed=seed)
    shard = shard_for_rank(sampler.batch_indexes(step), ranks - 1, ranks)
    assert np.array_equal(shard.uniform(13), epoch.batch_indexes(0).uniform(13)[shard.positions])
    assert len(np.unique([epoch.batch_indexes(0).uniform(13), epoch.batch_indexes(1).uniform(13)])) == 2 * 400 * 13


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


@quick
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30)), min_size=1, max_size=80), st.integers(0, 99))
def test_duplicates_stay_on_one_side(samples, seed):
    labels, groups = np.array(samples).T
    train, val = hold_out(labels, 0.3, seed, groups)
    assert sorted([*train, *val]) == list(range(len(labels)))
    assert not set(groups[train]) & set(groups[val])


@quick
@given(st.integers(1, 300), st.integers(1, 20), st.integers(1, 5), st.booleans())
def test_the_ranks_shards_hold_each_sample_once(samples, batch_size, ranks, grouped):
    lengths = np.random.default_rng(samples).integers(1, 99, samples) if grouped else None
    sampler = BatchSampler(samples=samples, batch_size=batch_size, seed=0, lengths=lengths)
    for steps in (
        map(sampler.batch_indexes, range(sampler.steps_per_epoch)),
        sequential_batches(samples, batch_size, lengths),
    ):
        shards = [[shard_for_rank(sampled, rank, ranks) for rank in range(ranks)] for sampled in steps]
        assert all(len(set(map(len, step))) == 1 for step in shards)
        counted = [
            sample_index.index
            for step in shards
            for shard in step
            for sample_index in shard
            if not sample_index.padding
        ]
        assert sorted(counted) == list(range(samples))


def test_grouping_by_length_saves_padding_and_keeps_the_batches_shuffled():
    lengths = np.random.default_rng(0).integers(1, 200, 3200)
    sampler = BatchSampler(samples=3200, batch_size=32, seed=0, lengths=lengths)
    longest = [max(lengths[sample_index.index] for sample_index in sampler.batch_indexes(step)) for step in range(100)]
    assert sum(longest) * 32 < 1.05 * lengths.sum()
    assert abs(np.corrcoef(longest, range(100))[0, 1]) < 0.3
