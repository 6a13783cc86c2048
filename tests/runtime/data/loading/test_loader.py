import multiprocessing
import random
import threading
from contextlib import closing

import numpy as np
import pytest
import torch

from kiln.data.batch import as_source
from kiln.data.loader import Loader, read_batch
from kiln.data.sampler import BatchSampler
from kiln.errors import InputError
from tests.runtime.toy import Points

SAMPLER = BatchSampler(samples=45, batch_size=20, seed=3)


def load(source, workers, prefetch):
    with closing(Loader(workers=workers, prefetch=prefetch)) as loader:
        return list(loader.batches(source, map(SAMPLER.batch_indexes, range(7))))


@pytest.mark.parametrize(("workers", "prefetch"), [(1, 0), (3, 2), (32, 20)])
def test_batches_are_the_same_whatever_the_workers(workers, prefetch):
    for got, expected in zip(load(Points(45), workers, prefetch), load(Points(45), 0, 0), strict=True):
        assert torch.equal(got.tensors["x"], expected.tensors["x"])
        assert torch.equal(got.weights, expected.weights)


def test_slices_of_a_step_load_as_the_whole_does():
    batch = load(Points(45), 2, 2)[4]
    for rank in range(3):
        part = read_batch(Points(45), SAMPLER.batch_indexes(4)[rank::3])
        assert torch.equal(part.tensors["x"], batch.tensors["x"][rank::3])


def test_padding_has_no_weight():
    last = load(Points(45), 2, 2)[2]
    assert (len(last), last.samples, last.total_weight) == (20, 5, 5)
    assert last.weights.tolist() == [1] * 5 + [0] * 15


def test_it_uses_no_process_or_shared_memory_and_leaves_no_thread():
    children = multiprocessing.active_children()
    with closing(Loader(workers=4, prefetch=3)) as loader:
        batch = next(loader.batches(Points(45), map(SAMPLER.batch_indexes, range(10**9))))
        assert multiprocessing.active_children() == children
    assert not batch.tensors["x"].is_shared()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("kiln-")]


def test_a_dataset_error_reaches_the_loop():
    with pytest.raises(IndexError):
        load(Points(5), 2, 2)


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return 45

    def __getitem__(self, index):
        return torch.rand(index % 3 + 1) + np.random.random() + random.random(), 0.5


@pytest.mark.parametrize("piped", [True, False])
def test_a_torch_dataset_gives_the_same_batches_from_processes(piped):
    source, children = as_source(Jittered()), multiprocessing.active_children()
    with closing(Loader(workers=2, prefetch=2, piped=piped)) as loader:
        batches = list(loader.batches(source, map(SAMPLER.batch_indexes, range(7))))
    for got, expected in zip(batches, load(source, 0, 0), strict=True):
        torch.testing.assert_close(got.tensors, expected.tensors, atol=0, rtol=0)
    assert batches[0].tensors["input"].is_shared() != piped
    assert (batches[0].tensors["input"].shape, batches[0].tensors["target"].dtype) == ((20, 3), torch.float32)
    assert multiprocessing.active_children() == children


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([("text", 1)] * 45, "'input' of a sample is a str"),
        ([(1, 2, 3)] * 45, "3 parts"),
        ([torch.zeros(2, size) for size in range(45)], "cannot be stacked"),
        (torch.utils.data.DataLoader([1]), "not a DataLoader"),
    ],
)
def test_samples_that_cannot_be_batched_get_cause_and_fix(data, message):
    with pytest.raises(InputError, match=message):
        load(as_source(data), 1, 1)
