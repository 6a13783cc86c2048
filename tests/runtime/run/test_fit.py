import signal
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from kiln.engine.stopping import Stop, Stopped
from kiln.errors import InputError, KilnError
from kiln.observe.events import Noted, Warned
from kiln.run.fit import fit
from kiln.settings import Settings, resolve_settings
from kiln.tasks.builtin import open_task
from tests.runtime.toy import Toy, whole
from tests.runtime.training import CPU, Recorder, read_events, read_json


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "run"
    torch.use_deterministic_algorithms(False)


def weights(out):
    return (out / "model.safetensors").read_bytes()


def test_the_saved_model_gives_the_reported_scores(out):
    task = Toy(stateful=True)
    summary = fit(task, Settings(out=out, micro_batch_size=4), CPU)
    model = task.build_model().eval()
    model.load_state_dict(safetensors.torch.load(weights(out)))
    val = whole(task.val_set).tensors
    outputs = model(val["x"])
    assert summary["val_loss"] == pytest.approx(task.loss(outputs, val).mean().item(), rel=1e-4)
    assert summary["val_accuracy"] == pytest.approx((outputs.argmax(1) == val["y"]).float().mean().item())
    assert summary == read_json(out / "summary.json")
    assert [summary[key] for key in ("format", "status", "steps", "train_samples", "val_samples")] == [
        1,
        "done",
        6,
        20,
        11,
    ]
    assert summary["plan"]["micro_batch_size"] == {"value": 4, "reason": "as you asked", "flag": "--micro-batch-size"}
    steps = [(event["step"], event["epoch"], event["samples"]) for event in read_events(out, "step")]
    assert steps == [(1, 1, 8), (2, 1, 8), (3, 1, 4), (4, 2, 8), (5, 2, 8), (6, 2, 4)]


def test_saved_settings_repeat_the_run_whatever_the_workers(pictures, out, tmp_path):
    asked = Settings(data=pictures, model="small-cnn", epochs=2, batch_size=8, seed=5, deterministic=True, out=out)
    fit(*open_task(asked), CPU)
    for flags, same in [({"workers": "0"}, True), ({"workers": "5"}, True), ({"seed": "6"}, False)]:
        again = resolve_settings(flags | {"out": str(tmp_path / "again")}, {}, out / "settings.json")
        fit(*open_task(again), CPU)
        assert (weights(tmp_path / "again") == weights(out)) == same


def test_measurements_are_reused_on_the_same_hardware_and_do_not_change_the_result(out):
    def run(machine):
        fit(Toy(stateful=True), Settings(out=out, max_steps=200, channels_last=True), machine)
        return read_json(out / "measurements.json")["trials"], weights(out)

    measured, reused, elsewhere = run(CPU), run(CPU), run(replace(CPU, cpu_name="another"))
    assert measured[0] == reused[0] != elsewhere[0]
    assert measured[1] == reused[1]


def test_an_earlier_run_is_moved_aside_and_the_user_is_told(out):
    fit(Toy(), Settings(out=out), CPU)
    first = {path.name: path.read_bytes() for path in out.glob("[!.]*")}
    (out / "notes.txt").write_text("mine")
    heard = Recorder()
    fit(Toy(), Settings(out=out, seed=1), CPU, sinks=[heard])
    fit(Toy(), Settings(out=out, seed=2), CPU)
    assert {path.name: path.read_bytes() for path in (out / "previous/1").iterdir()} == first
    assert read_json(out / "previous/2/settings.json")["seed"] == 1
    assert str(out / "previous/1") in heard.of(Noted)[0].message
    assert (out / "notes.txt").read_text() == "mine"


def test_bad_input_leaves_an_earlier_run_where_it_is(pictures, out):
    fit(Toy(), Settings(out=out), CPU)
    asked = Settings(data=pictures, model="torchvision/squeezenet1_1", pretrained=False, image_size=8, out=out)
    with pytest.raises(InputError):
        fit(*open_task(asked), CPU)
    assert read_json(out / "summary.json")["status"] == "done"
    assert not (out / "previous").exists()


def test_unreadable_pictures_are_named_once_and_not_scored(pictures, out):
    (pictures / "red/0.png").write_bytes(b"")
    asked = Settings(data=pictures, val=pictures, model="small-cnn", epochs=15, batch_size=12, image_size=8, out=out)
    summary = fit(*open_task(asked), CPU)
    assert (summary["skipped"], summary["val_accuracy"]) == (1, 1)
    assert [event["sample"] for event in read_events(out, "skipped")] == [str(pictures / "red/0.png")]
    assert read_events(out, "validation")[-1]["samples"] == 35


def test_nothing_readable_is_a_failure(pictures, out):
    for path in pictures.glob("*/*"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match="no training sample could be read"):
        fit(*open_task(Settings(data=pictures, model="small-cnn", out=out)), CPU)


class Greedy(Toy):
    def forward(self, model, batch):
        return torch.empty(2**60, dtype=torch.uint8)


class OnePixel(Toy):
    def build_model(self):
        return torch.nn.Sequential(torch.nn.Conv2d(8, 2, 4), torch.nn.BatchNorm2d(2), torch.nn.Flatten())


@pytest.mark.parametrize(
    ("task", "asked", "said"),
    [
        (Toy(), {"lr": 1e30}, r"(?s)diverged.*--lr"),
        (Greedy(), {}, r"(?s)memory ran out.*--micro-batch-size 4"),
        (OnePixel(), {"batch_size": 1}, r"(?s)batch norm.*--batch-size"),
    ],
)
def test_a_failure_is_explained_and_recorded(out, task, asked, said):
    with pytest.raises(KilnError, match=said) as caught:
        fit(task, Settings(out=out, **asked), CPU)
    summary = read_json(out / "summary.json")
    assert (summary["status"], summary["error"]) == ("failed", caught.value.cause)
    assert not (out / "model.safetensors").exists()


def test_one_sample_left_over_does_not_break_batch_norm(out):
    assert fit(OnePixel(17), Settings(out=out), CPU)["steps"] == 6


def test_a_signal_lets_the_step_finish(out):
    class Signalled(Toy):
        def forward(self, model, batch):
            signal.raise_signal(signal.SIGINT)
            return super().forward(model, batch)

    with pytest.raises(Stopped), Stop().listening() as stop:
        fit(Signalled(), Settings(out=out), CPU, stop=stop)
    summary = read_json(out / "summary.json")
    assert (summary["status"], summary["signal"], summary["steps"]) == ("stopped", 2, 1)
    assert len(read_events(out, "step")) == 1


def test_a_failed_compilation_warns_and_trains_as_eager_does(out, tmp_path):
    heard = Recorder()
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no-compiler"),), "force_disable_caches": True}):
        summary = fit(Toy(stateful=True), Settings(out=out, compile=True), CPU, sinks=[heard])
    assert (summary["status"], summary["plan"]["compile"]["value"]) == ("done", False)
    assert any("compiling failed" in warning.cause for warning in heard.of(Warned))
    fit(Toy(stateful=True), Settings(out=tmp_path / "eager", compile=False), CPU)
    assert weights(out) == weights(tmp_path / "eager")


def test_a_compiled_run_compiles_once_and_agrees_with_eager(out, tmp_path):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = fit(Toy(), Settings(out=out, compile=True), CPU)
    assert compiled["plan"]["compile"]["value"] is True
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    fit(Toy(), Settings(out=tmp_path / "eager", compile=False), CPU)
    saved = [safetensors.torch.load(weights(folder)) for folder in (out, tmp_path / "eager")]
    torch.testing.assert_close(*saved, atol=1e-4, rtol=0)
