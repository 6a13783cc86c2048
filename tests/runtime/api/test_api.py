import collections
import copy
import os
import pickle
import runpy
import signal

import pytest
import torch
from torch import nn

import kiln
from kiln.errors import InputError
from tests.runtime.toy import Toy, flat_weights
from tests.runtime.training import RUNTIME


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    os.environ |= {"KILN_DEVICE": "cpu", "KILN_THREADS": "1"}
    yield
    os.environ.clear()
    os.environ |= before


def test_fit_takes_flags_as_keywords(tmp_path):
    assert kiln.fit(Toy(), epochs=1, batch_size=5)["steps"] == 4
    assert (tmp_path / "runs/Toy/model.safetensors").exists()
    with pytest.raises(InputError, match="did you mean epochs"):
        kiln.fit(Toy(), epoch=1)


def test_the_example_loop_learns_and_has_nothing_left_the_second_time(capsys):
    outputs = []
    for _ in range(2):
        runpy.run_path(RUNTIME.parent / "examples/loop.py")
        outputs.append(capsys.readouterr().out)
    assert float(outputs[0].split()[-1]) > 0.95
    assert outputs[1].endswith(f"resuming after step 290\n{outputs[0].splitlines()[-1]}\n")


def test_a_prepared_model_computes_in_the_plans_precision_and_returns_fp32():
    model, seen = nn.Sequential(nn.Conv2d(3, 4, 3)), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    prepared = kiln.prepare(model, kiln.get_plan(model, precision="bf16", channels_last=True))
    assert (prepared(torch.ones(1, 3, 5, 5)).dtype, seen) == (torch.float32, [torch.bfloat16])
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    twin = copy.deepcopy(prepared)
    nn.init.zeros_(twin[0].weight), nn.init.zeros_(twin[0].bias)
    assert not twin(torch.ones(1, 3, 5, 5)).any()


def test_compiling_keeps_the_names_of_the_weights_and_the_model_can_be_pickled():
    model = nn.Sequential(nn.Linear(4, 4))
    prepared = kiln.prepare(model, kiln.get_plan(model, compile=True, precision="fp32"))
    assert (
        list(prepared.state_dict()) == list(pickle.loads(pickle.dumps(prepared)).state_dict()) == ["0.weight", "0.bias"]
    )


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


@pytest.mark.parametrize(
    ("dataset", "options", "expected"),
    [
        (range(10), {"batch_size": 4, "shuffle": False, "drop_last": True}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (range(10), {"batch_size": 2, "sampler": [9, 9, 3]}, [[9, 9], [3]]),
        (range(10), {"batch_sampler": [[1], [5, 2]], "num_workers": 0}, [[1], [5, 2]]),
        (range(4), {"batch_size": 2, "shuffle": False, "collate_fn": lambda rows: torch.tensor(sum(rows))}, [1, 5]),
        (range(2), {"shuffle": False, "worker_init_fn": abs}, [[0], [1]]),
        ({"a": 1, "b": 2}, {"batch_size": 2, "sampler": ["b", "a", "b"]}, [[2, 1], [2]]),
        (Numbers(), {"batch_size": 6}, [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]]),
    ],
)
def test_the_loader_takes_what_torchs_takes(dataset, options, expected):
    loader = kiln.loader(dataset, kiln.get_plan(nn.Linear(1, 1), workers=1), **options)
    assert [batch.tolist() for batch in loader] == expected
    assert (loader.dataset, loader.drop_last) == (dataset, "drop_last" in options)


def test_the_loader_refuses_what_torchs_refuses():
    with pytest.raises(InputError, match="mutually exclusive"):
        kiln.loader(range(4), kiln.get_plan(nn.Linear(1, 1)), sampler=[1], shuffle=True)


class CountingDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.read.append(index)
        return torch.randn(4) + index


def loop(out, *, tuned, stop_at=None):
    torch.manual_seed(0)
    model, data, totals = (
        nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)),
        CountingDataset(),
        {"loss": 0.0},
    )
    plan = kiln.get_plan(model, workers=0)
    plain = torch.utils.data.DataLoader(data, 5, shuffle=True, generator=torch.Generator() if tuned is None else None)
    sampler = torch.utils.data.RandomSampler(data) if tuned == "sampler" else None
    loader = kiln.loader(data, plan, batch_size=5, sampler=sampler) if tuned else plain
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    with kiln.Resumable(out, model=model, optimizer=optimizer, schedule=schedule, totals=totals) as run:
        for epoch in run.epochs(9):
            noise = torch.rand(())
            for batch in run.batches(loader):
                if run.step + 1 == stop_at:
                    signal.raise_signal(signal.SIGTERM)
                loss = model(batch + noise).square().mean()
                loss.backward()
                if run.step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                totals["loss"] += loss.item()
            schedule.step()
            totals["epochs", "ended"] = totals.get(("epochs", "ended"), 0) + 1
            if epoch == 2:
                break
    return flat_weights(model).tolist(), totals, len(data.read)


@pytest.mark.parametrize(
    "tuned",
    [True, "sampler", False, None],
    ids=["kiln's loader", "with a sampler", "torch's", "torch's with a generator"],
)
def test_a_stopped_loop_resumes_to_the_same_result_as_an_uninterrupted_one(tuned):
    for step in (2, 5, 12):  # the second is the last step of an epoch
        with pytest.raises(SystemExit) as ending:
            loop("stopped", tuned=tuned, stop_at=step)
        assert ending.value.code == 143
    *result, read = loop("stopped", tuned=tuned)
    assert result == list(loop("whole", tuned=tuned)[:2])
    assert read == (12 if tuned else 22)
    assert list(loop("stopped", tuned=tuned)) == [*result, 0]


def test_misuse_is_refused_before_any_training():
    with pytest.raises(InputError, match="a deque"):
        kiln.Resumable("run", recent={"losses": collections.deque()})
    with pytest.raises(InputError, match="once in each of run"), kiln.Resumable("run") as run:
        next(run.batches([1]))


def test_another_loops_checkpoint_is_refused():
    loop("run", tuned=True)
    with pytest.raises(InputError, match="saved model, optimizer"), kiln.Resumable("run", net=nn.Linear(1, 1)):
        pass
