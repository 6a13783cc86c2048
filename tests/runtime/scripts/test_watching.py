"""`train --out` on scripts that have no callback."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.runtime.integrations.test_callbacks import LIGHTNING
from tests.runtime.scripts.support import plain, train

GAN = """
first, second = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(device), nn.Linear(4, 1).to(device)
one, other = torch.optim.Adam(first.parameters(), 0.25), torch.optim.SGD(second.parameters(), 0.01)
scaler, loader = torch.amp.GradScaler(device), DataLoader(torch.randn(12, 4), 3, shuffle=True)
if os.path.exists("saved.pt"):
    one.load_state_dict(torch.load("saved.pt"))
losses, others = [0.0], []
for epoch in range(2):
    for number, batch in enumerate(loader):
        loss = first(batch.to(device)).square().mean() / 2
        scaler.scale(loss).backward()
        losses[-1] += loss.item()
        if number % 2:
            scaler.step(one), scaler.update(), one.zero_grad(), losses.append(0.0)
            loss = second(batch.to(device)).mean()
            loss.backward(), other.step(), others.append(loss.item())
    with torch.no_grad():
        list(loader)
show(losses=losses[:-1], others=others)
"""


def test_steps_are_recorded_and_no_result_changes(tmp_path):
    seen, errors, events = train(tmp_path, GAN, "--tensorboard")
    assert seen == plain(tmp_path)
    steps = events("step")
    assert [each["loss"] for each in steps] == pytest.approx(seen["losses"])
    assert [(each["step"], each["epoch"]) for each in steps] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert {(each["lr"], each["samples"], each["data_wait_seconds"] > 0) for each in steps} == {(0.25, 6, True)}
    assert [each["metrics"]["loss_2"] for each in events("metrics")] == seen["others"]
    assert [(each["model"], each["parameters"], each["train_samples"]) for each in events("training")] == [
        ("Sequential", 20, 12)
    ]
    summary = events("end")[0]["summary"]
    assert (summary["steps"], summary["samples_per_second"] > 0, summary["peak_memory_bytes"] > 2**20) == (
        4,
        True,
        True,
    )
    assert "bottleneck: " in errors and "--optimize" in errors
    curves = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [each.value for each in curves.Scalars("train/loss")] == pytest.approx(seen["losses"])


@pytest.mark.release
def test_a_resumed_script_goes_on_with_its_curve(tmp_path):
    for _ in range(2):
        events = train(tmp_path, GAN + "torch.save(one.state_dict(), 'saved.pt')")[2]
    assert [each["step"] for each in events("step")] == list(range(1, 9))


@pytest.mark.parametrize(
    "logs",
    [
        "import kiln; kiln.log(loss=torch.tensor(step), size=3, val_accuracy=0.5)",
        pytest.param(
            "[writer.add_scalar(*each) for each in {'Loss/train': step, 'size': 3, 'accuracy/val': 0.5}.items()]",
            marks=pytest.mark.ci,
        ),
    ],
    ids=["kiln.log", "TensorBoard"],
)
def test_what_the_script_logs_comes_before_the_backward_pass(tmp_path, logs):
    source = f"""
    from torch.utils.tensorboard import SummaryWriter
    model, writer = nn.Linear(2, 1), SummaryWriter("elsewhere")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        model(torch.ones(5, 2)).sum().backward()
        optimizer.step()
        {logs}
    """
    events = train(tmp_path, source)[2]
    assert [(each["loss"], each["samples"]) for each in events("step")] == [(0, 0), (1, 5), (2, 5)]
    assert [(each["step"], each["metrics"]) for each in events("metrics")] == [(n, {"size": 3}) for n in (1, 2, 3)]
    assert [(each["step"], each["metrics"]) for each in events("validation")][-1] == (3, {"accuracy": 0.5})


LOOP = """
import kiln
from torch.utils.tensorboard import SummaryWriter
model = nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step(batch):
    model(batch).sum().backward(), optimizer.step()
"""


@pytest.mark.ci
@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("for _ in range(70): step(torch.ones(5, 2))", [0] + [5] * 69),
        ("for images in DataLoader(torch.ones(6, 3, 2), 4, collate_fn=list): step(images[0])", [4, 2]),
        ("for x in kiln.loader(torch.ones(9, 2), kiln.get_plan(model, workers=1), batch_size=4): step(x)", [4, 4, 1]),
    ],
    ids=["no loader", "lists of images", "kiln.loader"],
)
def test_samples_are_counted(tmp_path, loop, expected):
    assert [each["samples"] for each in train(tmp_path, LOOP + loop)[2]("step")] == expected


@pytest.mark.ci
@pytest.mark.parametrize(
    "logs",
    [
        "kiln.log(loss=n); step(torch.ones(2)); kiln.log(val_loss=9)",
        "step(torch.ones(2)); writer.add_scalars('loss', {'train': n, 'val': 9}, n)",
        "step(torch.ones(2)); writer.add_scalar('loss', n); held_out.add_scalar('loss', 9)",
    ],
    ids=["before the step", "add_scalars", "two writers"],
)
def test_each_step_gets_its_own_training_loss(tmp_path, logs):
    source = f"writer, held_out = SummaryWriter('logs/train'), SummaryWriter('logs/val')\nfor n in (1, 2, 3): {logs}"
    events = train(tmp_path, LOOP + source)[2]
    assert [(each["step"], each["loss"]) for each in events("step")] == [(1, 1), (2, 2), (3, 3)]
    assert [(each["step"], each["metrics"]) for each in events("validation")] == [(n, {"loss": 9}) for n in (1, 2, 3)]


@pytest.mark.ci
def test_processes_that_train_side_by_side_give_one_curve(tmp_path):
    source = """
import multiprocessing
together = multiprocessing.Barrier(2)
def work():
    for _ in range(4):
        step(torch.ones(2)), together.wait()
others = [multiprocessing.Process(target=work) for _ in range(2)]
[each.start() for each in others], [each.join() for each in others]
"""
    assert [each["step"] for each in train(tmp_path, LOOP + source)[2]("step")][:3] == [1, 2, 3]


@pytest.mark.ci
def test_lightning_gets_its_callbacks_metrics(tmp_path):
    source = LIGHTNING.replace("LIBRARY", "lightning").replace("callbacks=[KilnCallback()], ", "")
    events = train(tmp_path, source)[2]
    assert [(each["step"], each["loss"], each["samples"]) for each in events("step")] == [
        (step, 0.5, 8) for step in range(1, 13)
    ]
    assert events("end")[0]["summary"]["val_accuracy"] == 0.75


@pytest.mark.release
def test_trainer_gets_its_callbacks_metrics_and_keeps_its_signals(tmp_path):
    source = """
    import signal, transformers
    class Model(nn.Linear):
        def forward(self, x):
            show(has_handler=signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
            return {"loss": super().forward(x).mean() * 0 + 2}
    arguments = transformers.TrainingArguments("out", max_steps=4, logging_steps=2, report_to="none", use_cpu=True)
    transformers.Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 16).train()
    """
    seen, _, events = train(tmp_path, source)
    assert [(each["step"], each["loss"], each["samples"]) for each in events("step")] == [(2, 2, 16), (4, 2, 16)]
    assert (seen["has_handler"], events("metrics")[0]["metrics"]) == (False, {"grad_norm": 0})
