"""`train --optimize`, and the flags that set one part of it."""

import pytest
import torch
from torch import nn

from kiln.plan import Measurements, Trial, Variant, Workload
from kiln.plan.inputs import PlanInputs
from kiln.plan.script import UNTOUCHED, ModelPlan
from kiln.scripts.trials import ModelTrials, RecordedCall, TunedCall, model_obstacles
from kiln.settings import Settings
from kiln.system.machine import Machine
from tests.runtime.scripts.support import plain, train

BF16, BOTH = Variant("bf16", False), Variant("bf16", True)
CLASSIFIER = """
sys.seen = seen = set()  # where the search for a model's state does not look
class Spy(nn.ReLU):
    def forward(self, x):
        sys.seen.add((str(x.dtype), x.is_contiguous()))
        return x.relu()
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), Spy(), nn.Flatten(), nn.Linear(288, 2)).to(device)
wrapped, inputs, losses = model, torch.randn(16, 3, 8, 8).to(device), []
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    wrapped, inputs = nn.parallel.DistributedDataParallel(model), inputs + int(os.environ["RANK"])
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(8):
    seen.clear()
    for part in inputs.chunk(2):
        outputs = wrapped(part)
        loss = (outputs - 1).square().mean()
        loss.backward()
    optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
torch.save([model, optimizer.state_dict()], "saved.pt")
show(losses=losses, seen=sorted(seen), dtype=str(outputs.dtype), random=torch.rand(1).item())
show(keys=list(model.state_dict()), batches=int(model[1].num_batches_tracked))
show(has_kiln=b"kiln" in open("saved.pt", "rb").read())
show(groups=optimizer.state_dict()["param_groups"], is_contiguous=model[0].weight.is_contiguous())
"""
ALL = "--precision=bf16", "--channels-last=on", "--fused-optimizer=on"


def test_a_tuned_script_learns_the_same_and_saves_the_same(tmp_path):
    tuned, errors, events = train(tmp_path, CLASSIFIER, *ALL)
    untouched = plain(tmp_path)
    assert (tuned.pop("seen"), untouched.pop("seen")) == ([["torch.bfloat16", False]], [["torch.float32", True]])
    losses = tuned.pop("losses")
    assert losses[:2] == untouched["losses"][:2] and losses == pytest.approx(untouched.pop("losses"), rel=0.05)
    assert tuned == untouched
    assert "fused-optimizer on" in errors and "precision bf16 as you asked" in errors
    assert len(events("step")) == 8


@pytest.mark.ci
def test_ranks_stay_alike(tmp_path):
    source = CLASSIFIER + "show(**{os.environ['RANK']: sum(each.sum().item() for each in model.parameters())})"
    source = source.replace("show(l", "time.sleep(int(os.environ['RANK']))\nshow(l")
    seen, errors, events = train(tmp_path, source, "--torchrun", "--nproc-per-node=2", "--optimize", *ALL)
    assert (seen["0"], seen["seen"]) == (seen["1"], [["torch.bfloat16", False]])
    assert errors.count("tuning Sequential") == 1
    assert [each["samples"] for each in events("step")][1:] == [32] * 7


@pytest.mark.release
def test_blocks_are_compiled_in_place_and_a_later_failure_costs_only_speed(tmp_path):
    source = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.other = nn.Linear(8, 8), nn.Linear(8, 8)
        def forward(self, x):
            if torch.compiler.is_compiling() and len(x) == 3:
                return x.view(7)
            return self.other(self.one(x).relu()) + 0.001 * torch.compiler.is_compiling()
    model, marks = nn.Sequential(Block(), Block()), []
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for size in (4, 4, 4, 3, 4):
        loss = model(torch.ones(size, 8)).mean()
        loss.backward(), optimizer.step(), marks.append(loss.item())
    show(compiled=[abs(mark - marks[0]) > 1e-4 for mark in marks], key=next(iter(model.state_dict())))
    """
    seen, errors, _ = train(tmp_path, source, "--compile=on")
    assert seen == {"compiled": [False, False, True, False, False], "key": "0.one.weight"}, errors
    assert "Sequential failed when tuned, and goes on untouched" in errors


LOADERS = """
class Numbers(Dataset):
    def __len__(self):
        return 30
    def __getitem__(self, index):
        return index, "here" if os.getpid() == parent else "worker"
class Counting(Numbers):
    count = 0
    def __getitem__(self, index):
        self.count += 1
        return super().__getitem__(index)
class Fragile(Numbers):
    def __getitem__(self, index):
        assert os.getpid() == parent or index < 20
        return super().__getitem__(index)
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Numbers()[index] for index in range(30))
parent = os.getpid()
loaders = dict(plain=DataLoader(Numbers(), 2, True), own=DataLoader(Numbers(), 2, num_workers=0))
loaders |= dict(counting=DataLoader(Counting(), 2), stream=DataLoader(Stream(), 2), fragile=DataLoader(Fragile()))
for name, loader in loaders.items():
    batches = [batch for _ in range(2) for batch in loader]
    show(**{name: [[indexes.tolist() for indexes, _ in batches], batches[-1][1][0]]})
"""


@pytest.mark.ci
def test_workers_keep_the_order_and_go_only_where_they_are_safe(tmp_path):
    tuned, errors, _ = train(tmp_path, LOADERS, "--workers=2")
    untouched = plain(tmp_path)
    assert tuned == untouched | {"plain": [untouched["plain"][0], "worker"]}
    for reason in ("sets its own", "has state that changes", "repeat an iterable dataset", "workers failed"):
        assert reason in errors


CHANGING_DATA = """
import numpy as np
class Scaled(Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        return self.read(index)
    def read(self, index):
        return index * scale
class Labels(Scaled):
    def read(self, index):
        return self.labels[index]
scale, labeled, scaled, relabeled = 1, Labels(), [], []
labeled.labels = np.zeros(40)
for batch in DataLoader(Scaled()):
    scale += 1
    scaled.append(batch.item())
for batch in DataLoader(labeled):
    labeled.labels += 1
    relabeled.append(batch.item())
drawn = DataLoader(range(9), batch_sampler=(torch.randint(9, (1,)).tolist() for _ in range(30)))
seeded = DataLoader(range(20), shuffle=True, generator=torch.Generator().manual_seed(0))
show(scaled=scaled, relabeled=relabeled, drawn=[batch.item() + torch.rand(1).item() for batch in drawn])
show(seeded=[batch.item() for _ in range(3) for _, batch in zip(range(19), seeded)])
"""


@pytest.mark.ci
def test_workers_never_change_what_the_script_sees(tmp_path):
    assert train(tmp_path, CHANGING_DATA, "--workers=2")[0] == plain(tmp_path)


HABITS = """
from torch.utils.checkpoint import checkpoint
def fit(call):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(5):
        loss = call(model, torch.randn(4, 3, 8, 8), step).square().mean()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
    show(**{call.__name__: loss.item()})
@fit
def penalty(model, x, step):
    gradients = torch.autograd.grad(model(x.requires_grad_()).sum(), [x, model[2].weight], create_graph=True)
    return gradients[0].view(4, -1).norm(dim=1) + gradients[1].view(-1).norm()
@fit
def checkpointed(model, x, step):
    return checkpoint(model, x, use_reentrant=False)
@fit
def checkpointed_later(model, x, step):
    return checkpoint(model, x, use_reentrant=False) if step > 2 else model(x)
@fit
def hooked_later(model, x, step):
    if step == 3:
        model[0].register_forward_hook(lambda module, inputs, output: print(end="", flush=output.view(-1).numel()))
    return model(x)
"""


@pytest.mark.ci
def test_tuning_breaks_no_use_of_the_model(tmp_path):
    tuned, errors, _ = train(tmp_path, HABITS, "--channels-last=on")
    assert tuned == pytest.approx(plain(tmp_path), rel=1e-3)
    assert errors.count("channels-last on") == 3


@pytest.mark.ci
def test_a_model_with_checkpointed_blocks_is_tuned_as_one(tmp_path):
    source = """
    class Model(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self[1], self[0](x), use_reentrant=False)
    import torch.utils.checkpoint
    model = Model(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        model(torch.ones(2, 8)).sum().backward(), optimizer.step()
    """
    errors = train(tmp_path, source, "--precision=bf16")[1]
    assert errors.count("tuning") == 1 and "tuning Model: precision bf16" in errors


class Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.drop, self.run = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), forward

    def forward(self, x):
        return self.run(self, self.norm(self.conv(x)))


def recorded(model):
    call = RecordedCall((torch.randn(4, 3, 8, 8),), {})
    call.run(model)
    return call


@pytest.mark.parametrize(
    ("forward", "variant", "failure"),
    [
        (lambda model, x: model.drop(x), BOTH, None),
        (lambda model, x: x.view(4, -1), BOTH, "view size is not compatible"),
        (lambda model, x: (x + 1000) - 1000, BF16, "its outputs differ"),
    ],
)
def test_a_trial_compares_with_the_untouched_model_and_leaves_no_trace(forward, variant, failure):
    call = recorded(model := Model(forward))
    model.conv.weight.grad = torch.ones(4, 3, 3, 3)
    before = [each.clone() for each in (*model.state_dict().values(), model.conv.weight.grad, torch.get_rng_state())]
    trial = ModelTrials(model, call).run(variant)
    assert failure in trial.failure if failure else trial.failure is None
    assert all(map(torch.equal, before, (*model.state_dict().values(), model.conv.weight.grad, torch.get_rng_state())))
    assert model.drop.training


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda model, x: setattr(model, "last", x) or x, "keeps state in attributes"),
        (lambda model, x: torch.distributions.Normal(x, 1), "returns an object of class Normal"),
    ],
)
def test_what_a_trial_cannot_judge_is_left_alone(forward, reason):
    model = Model(forward)
    assert reason in model_obstacles(model, recorded(model), needs_eager_backward=False)["precision"]


def test_state_outside_the_model_is_noticed():
    generator, losses = torch.Generator(), []
    for forward in (lambda _, x: x * torch.rand(1, generator=generator), lambda _, x: losses.append(x.sum()) or x):
        assert "keeps state" in recorded(Model(forward)).obstacle


def test_a_model_that_fills_in_its_batch_is_left_alone():
    class Filling(nn.Linear):
        def forward(self, batch):
            batch["output"] = super().forward(batch["input"])
            return batch["output"]

    (call := RecordedCall(({"input": torch.ones(2)},), {})).run(Filling(2, 2))
    assert call.obstacle == "its forward pass changes its inputs"


def test_a_trial_calls_no_hook_of_a_weight():
    model = Model(lambda model, x: x)

    @model.conv.register_forward_hook
    def make_inputs_require_grads(*_):
        """As Transformers names it."""

    assert not model_obstacles(model, recorded(model), needs_eager_backward=False)
    model.conv.weight.register_hook(print)
    assert "hooks" in model_obstacles(model, recorded(model), needs_eager_backward=False)["precision"]


def test_a_deep_untrained_model_with_batch_norm_may_have_bf16():
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(30) for part in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())))
    (call := RecordedCall((torch.randn(16, 32),), {})).run(model)
    assert ModelTrials(model, call).run(BF16).failure is None


def test_probabilities_are_not_rounded_to_one():
    model = Model(lambda model, x: torch.sigmoid(x * 0 + 8).flatten())
    call = recorded(model)
    outputs = TunedCall(model, BF16, call)(model, *call.inputs)
    assert outputs.unique().tolist() == pytest.approx([0.99966], abs=1e-5)


def test_a_disabled_autocast_around_the_loop_leaves_no_stale_weights():
    model = Model(lambda model, x: x)
    tuned = TunedCall(model, BF16, call := recorded(model))
    with torch.autocast("cpu", enabled=False):
        tuned(model, *call.inputs)
        nn.init.zeros_(model.conv.weight), nn.init.zeros_(model.conv.bias)
        assert not tuned(model, *call.inputs).any()


def test_the_scripts_own_precision_and_layout_win():
    model = Model(lambda model, x: x).to(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        call = recorded(model)
    assert set(model_obstacles(model, call, needs_eager_backward=False)) == {"precision", "channels_last"}


@pytest.mark.parametrize(
    ("settings", "seconds", "steps", "kept", "tried_next"),
    [
        ({"optimize": True}, (1, 1, 0.99, 0.5), 2, BOTH, None),
        ({"optimize": True}, (1, 1.2, 0.99, 1.1), 2, UNTOUCHED, None),
        ({"optimize": True}, (1, 1, 0.5, None), 2, BF16, None),
        ({"optimize": True, "precision": "bf16"}, (1, 1, 2, 2), 2, BF16, None),
        ({"optimize": True}, (1, 1, 0.5, 0.5), 4096, BF16, Variant("bf16", False, compile=True)),
        ({"precision": "fp16"}, (1, 1, 1, 1), 4096, UNTOUCHED, None),
    ],
)
def test_a_choice_is_kept_if_it_agrees_and_is_faster_or_was_asked_for(settings, seconds, steps, kept, tried_next):
    variants = UNTOUCHED, Variant("fp32", True), BF16, BOTH
    trials = tuple(Trial(variant=each, step_seconds=time) for each, time in zip(variants, seconds, strict=True))
    machine = Machine(cpus=4, memory_bytes=2**33, shm_bytes=0, cpu_has_bf16=True, has_compiler=True)
    known = Measurements(workload=Workload(steps=steps, convolutional=True), trials=trials)
    plan = ModelPlan(PlanInputs(machine, Settings(**settings), known))
    assert (plan.variant, plan.next_trial()) == (kept, tried_next)
