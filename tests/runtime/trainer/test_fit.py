import math
import signal
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from kiln.errors import InputError, KilnError
from kiln.observe.events import Noted, Warned
from kiln.settings import Settings, resolve_settings
from kiln.signals import Stopped, StopSignal
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.toy import Points, Toy, whole
from tests.runtime.training import CPU, Recorder, contents, read_events, read_json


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
    assert summary["plan"]["micro_batch_size"] == {
        "value": 4,
        "reason": "as you asked",
        "flag": "--micro-batch-size",
        "applies": True,
    }
    steps = [(event["step"], event["epoch"], event["samples"]) for event in read_events(out, "step")]
    assert steps == [(1, 1, 8), (2, 1, 8), (3, 1, 4), (4, 2, 8), (5, 2, 8), (6, 2, 4)]


def test_saved_settings_repeat_the_run_whatever_the_workers(image_folder, out, tmp_path):
    asked = Settings(data=image_folder, model="small-cnn", epochs=2, batch_size=8, seed=5, deterministic=True, out=out)
    fit(*open_task(asked), CPU)
    for flags, same in [({"workers": "0"}, True), ({"workers": "5"}, True), ({"seed": "6"}, False)]:
        again = resolve_settings(flags | {"out": str(tmp_path / "again"), "fresh": "on"}, {}, out / "settings.json")
        fit(*open_task(again), CPU)
        assert (weights(tmp_path / "again") == weights(out)) == same


def test_measurements_are_reused_on_the_same_hardware_and_do_not_change_the_result(out):
    def run(machine):
        fit(Toy(stateful=True), Settings(out=out, max_steps=200, channels_last=True, fresh=True), machine)
        return read_json(out / "measurements.json")["trials"], weights(out)

    measured, reused, elsewhere = run(CPU), run(CPU), run(replace(CPU, cpu_name="another"))
    assert measured[0] == reused[0] != elsewhere[0]
    assert measured[1] == reused[1]


def test_fresh_moves_the_earlier_run_aside_and_says_so(out):
    fit(Toy(), Settings(out=out), CPU)
    first = contents(out)
    (out / "notes.txt").write_text("mine")
    heard = Recorder()
    fit(Toy(), Settings(out=out, seed=1, fresh=True), CPU, sinks=[heard])
    fit(Toy(), Settings(out=out, seed=2, fresh=True), CPU)
    assert contents(out / "previous/1") == first
    assert read_json(out / "previous/2/settings.json")["seed"] == 1
    assert str(out / "previous/1") in heard.of(Noted)[0].message
    assert (out / "notes.txt").read_text() == "mine"


def test_bad_input_leaves_an_earlier_run_where_it_is(image_folder, out):
    fit(Toy(), Settings(out=out), CPU)
    asked = Settings(
        data=image_folder, model="torchvision/squeezenet1_1", pretrained=False, image_size=8, out=out, fresh=True
    )
    with pytest.raises(InputError):
        fit(*open_task(asked), CPU)
    assert read_json(out / "summary.json")["status"] == "done"
    assert not (out / "previous").exists()


def test_unreadable_images_are_named_once_and_not_scored(image_folder, out):
    cut, empty = image_folder / "red/0.png", image_folder / "red/1.png"
    cut.write_bytes(cut.read_bytes()[:200])  # its header is whole, so only reading it shows the damage
    empty.write_bytes(b"")
    asked = Settings(
        data=image_folder, val=image_folder, model="small-cnn", epochs=15, batch_size=12, image_size=8, out=out
    )
    with pytest.raises(InputError, match=r"2 of 72 samples cannot be read, which is over 1%.*it is empty"):
        open_task(asked)
    with pytest.raises(InputError, match=r"3 of 72 samples.*truncated"):
        fit(*open_task(replace(asked, max_skipped=0.03)), CPU)
    summary = fit(*open_task(replace(asked, max_skipped=0.05)), CPU)
    assert (summary["skipped"], summary["val_accuracy"]) == (3, 1)
    assert {event["sample"] for event in read_events(out, "skipped")} == {str(cut), str(empty)}
    assert read_events(out, "validation")[-1]["samples"] == 34


def test_nothing_readable_is_a_failure(image_folder, out):
    for path in image_folder.glob("*/*"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match="no sample of --data could be read"):
        fit(*open_task(Settings(data=image_folder, model="small-cnn", out=out)), CPU)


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
        (Toy(), {"lr": 1e30, "precision": "fp32"}, r"(?s)diverged(?!.*fp32)"),
        (Greedy(), {}, r"(?s)memory ran out.*--image-size"),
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
        sanity_val_steps = 0

        def forward(self, model, batch):
            signal.raise_signal(signal.SIGINT)
            return super().forward(model, batch)

    with pytest.raises(Stopped), StopSignal().listening() as stop:
        fit(Signalled(), Settings(out=out, micro_batch_size=8, channels_last=True), CPU, stop=stop)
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


@pytest.mark.ci
def test_a_compiled_run_compiles_once_and_agrees_with_eager(out, tmp_path):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = fit(Toy(), Settings(out=out, compile=True), CPU)
    assert compiled["plan"]["compile"]["value"] is True
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    fit(Toy(), Settings(out=tmp_path / "eager", compile=False), CPU)
    saved = [safetensors.torch.load(weights(folder)) for folder in (out, tmp_path / "eager")]
    torch.testing.assert_close(*saved, atol=1e-4, rtol=0)


class Worsening(Toy):
    """Its score is highest at the second validation."""

    goal = ("max", "score")
    sanity_val_steps = 0  # it counts its validations

    def __init__(self):
        super().__init__()
        self.val_set, self.scores = Points(4), iter([1, 3, 2, 2.5, 0, 0])

    def metrics(self, outputs, batch):
        return {"score": torch.full((4,), float(next(self.scores)))}


def test_early_stopping_keeps_the_best_weights(out):
    summary = fit(Worsening(), Settings(out=out, epochs=6, patience=2, keep_checkpoints=1), CPU)
    assert [summary[key] for key in ("steps", "kept_step", "val_score", "stopped_early")] == [12, 6, 3, True]
    best, last = (safetensors.torch.load_file(path) for path in sorted(out.glob("checkpoints/*/model.safetensors")))
    torch.testing.assert_close(safetensors.torch.load(weights(out)), best, atol=0, rtol=0)
    assert not torch.equal(best["0.weight"], last["0.weight"])
    assert fit(Worsening(), Settings(out=out, epochs=3, keep_weights="last", fresh=True), CPU)["val_score"] == 2


def test_a_loss_that_is_not_finite_stops_at_once_and_keeps_the_last_good_checkpoint(out):
    class Exploding(Toy):
        steps = sanity_val_steps = 0

        def loss(self, outputs, batch):
            self.steps += 1
            return super().loss(outputs, batch) * (math.nan if self.steps == 6 else 1)

    with pytest.raises(KilnError, match="diverged: at step 6 the loss"):
        fit(
            Exploding(800),
            Settings(out=out, micro_batch_size=8, channels_last=True, checkpoint_every=2, deterministic=True),
            CPU,
        )
    assert read_json(out / "summary.json")["steps"] == 6
    kept = max((out / "checkpoints").iterdir())
    assert kept.name == "step-0000000004"
    assert all(tensor.isfinite().all() for tensor in safetensors.torch.load_file(kept / "model.safetensors").values())


def test_a_dry_run_tries_every_part_and_leaves_the_real_run_alone(out):
    task = Toy(800)
    task.val_set = Points(400)
    for _ in range(2):
        summary = fit(task, Settings(out=out, dry_run=True, epochs=1), CPU)
    assert [path.name for path in out.iterdir()] == ["dry-run"]
    assert (summary["steps"], read_events(out / "dry-run", "validation")[0]["samples"]) == (8, 32)
    assert read_events(out / "dry-run", "checkpoint")
    assert summary["estimated_seconds"] > 0
    assert (out / "dry-run/model.safetensors").exists()
    assert fit(task, Settings(out=out, epochs=1), CPU)["steps"] == 100
    assert not read_events(out, "resume")
    assert not (out / "dry-run").exists()


def test_a_model_that_flattens_with_view_gets_the_contiguous_format(out):
    class Viewing(Toy):
        def forward(self, model, batch):
            maps = model[:2](batch["x"])
            return model[-1](maps.view(len(maps), -1))

    assert fit(Viewing(), Settings(out=out), CPU)["plan"]["channels_last"]["value"] is False


def test_a_file_that_a_users_dataset_cannot_read_is_skipped(out):
    class Files(list):
        def __getitem__(self, index):
            if index == 7:
                raise FileNotFoundError("7.png is gone")
            return super().__getitem__(index)

    task = Toy()
    task.train_set = Files({"x": torch.ones(8, 4, 4), "y": 0} for _ in range(200))
    assert fit(task, Settings(out=out, epochs=1), CPU)["skipped"] == 1
    assert sum(event["samples"] for event in read_events(out, "step")) == 199


class SavedAsItself(Toy):
    def save_model(self, model, folder):
        torch.save(model.state_dict(), folder / "weights.pt")

    def load_model(self, folder):
        model = self.build_model()
        model.load_state_dict(torch.load(folder / "weights.pt"))
        return model


def test_a_task_that_can_load_its_model_has_it_checked(tmp_path):
    class Forgetful(SavedAsItself):
        def load_model(self, folder):
            return self.build_model()

    assert fit(SavedAsItself(stateful=True), Settings(out=tmp_path / "whole"), CPU)["saved_model_error"] == 0
    with pytest.raises(KilnError, match="is not the one that was trained"):
        fit(Forgetful(), Settings(out=tmp_path / "lost"), CPU)


def test_a_task_that_cannot_save_fails_before_its_first_step(tmp_path):
    class Unsavable(Toy):
        def save_model(self, model, folder):
            raise NotImplementedError

    with pytest.raises(NotImplementedError):
        fit(Unsavable(), Settings(out=tmp_path / "run"), CPU)
    assert not read_events(tmp_path / "run", "step")
