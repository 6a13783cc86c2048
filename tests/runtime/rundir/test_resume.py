import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.signals import Paused, StopSignal
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.faults.runs import Folder
from tests.runtime.toy import Points, Toy
from tests.runtime.training import CPU, contents, read_events, stopped_at

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def asked(tmp_path):
    yield Settings(out=tmp_path / "run", epochs=4, deterministic=True, checkpoint_every=2, keep_weights="last")
    torch.use_deterministic_algorithms(False)


def uninterrupted(task, settings):
    fit(task, replace(settings, out=settings.out.with_name("whole")), CPU)
    return Folder(settings.out.with_name("whole")).outcome()


@pytest.mark.parametrize(
    "flags", [{}, {"precision": "fp16", "max_grad_norm": 1.0}, {"micro_batch_size": 3, "patience": 1, "lr": 0.3}]
)
def test_stops_within_an_epoch_and_before_its_validation_change_nothing(asked, flags):
    asked = replace(asked, **flags)
    for step in (1, 3, 4):
        stopped_at(step, Toy(stateful=True), asked)
    fit(Toy(stateful=True), asked, CPU)
    assert Folder(asked.out).outcome() == uninterrupted(Toy(stateful=True), asked)


def test_a_resume_reads_nothing_that_it_skips(asked):
    class Watched(Points):
        def load(self, index, rng):
            read.add(index)
            return super().load(index, rng)

    task, read, asked = Toy(), set(), replace(asked, epochs=1)
    task.train_set = Watched(80)
    stopped_at(7, task, asked)
    read.clear()
    fit(task, asked, CPU)
    assert len(read) == 24


def test_a_finished_run_is_left_alone_and_more_epochs_extend_it(asked):
    summary, before = fit(Toy(), asked, CPU), contents(asked.out)
    assert (fit(Toy(), asked, CPU), contents(asked.out)) == (summary, before)
    assert fit(Toy(), replace(asked, epochs=5), CPU)["steps"] == 15
    assert Folder(asked.out).steps() == list(range(1, 16))


@pytest.mark.parametrize(
    ("samples", "flags", "said"),
    [
        (20, {"lr": 0.5}, "--lr was 0.01, and is now 0.5"),
        (20, {"weight_decay": 0.9, "seed": 1}, "--weight-decay was 0.05, and is now 0.9; --seed was 0"),
        (20, {"epochs": 3}, "gave 12 steps, and now give 9"),
        (21, {}, "training samples was 20, and is now 21"),
    ],
)
def test_another_run_is_refused_and_nothing_is_overwritten(asked, samples, flags, said):
    stopped_at(2, Toy(), asked)
    before = contents(asked.out)
    with pytest.raises(InputError, match=said):
        fit(Toy(samples), replace(asked, **flags), CPU)
    assert contents(asked.out) == before
    assert fit(Toy(samples), replace(asked, allow_changes=True, **flags), CPU)["status"] == "done"
    assert read_events(asked.out, "resume")[0]["step"] == 2


def test_an_allowed_change_takes_effect_and_the_batch_size_is_never_one(asked):
    stopped_at(2, Toy(), asked)
    with pytest.raises(InputError, match="keep its --batch-size"):
        fit(Toy(), replace(asked, allow_changes=True, batch_size=4), CPU)
    fit(Toy(), replace(asked, allow_changes=True, weight_decay=0.9), CPU)
    assert '["weight_decay", 0.9]' in (Folder(asked.out).last_checkpoint() / "state.json").read_text()


def test_a_finished_run_that_lost_its_model_writes_it_again(asked):
    fit(Toy(), asked, CPU)
    before = Folder(asked.out).outcome()
    (asked.out / "model.safetensors").unlink()
    fit(Toy(), asked, CPU)
    assert Folder(asked.out).outcome() == before


def test_fresh_acts_once_for_a_job_that_is_restarted(asked, monkeypatch):
    fit(Toy(), asked, CPU)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")  # its first start died before it got to the folder
    stopped_at(2, Toy(), replace(asked, fresh=True))
    fit(Toy(), replace(asked, fresh=True), CPU)
    assert [path.name for path in (asked.out / "previous").iterdir()] == ["1"]
    assert read_events(asked.out, "resume")[0]["step"] == 2


def test_images_may_move_and_may_not_change(asked, image_folder, tmp_path):
    asked = replace(asked, data=image_folder, model="small-cnn", image_size=8)
    stopped_at(1, *open_task(asked))
    asked = replace(asked, data=shutil.move(image_folder, tmp_path / "moved"))
    stopped_at(2, *open_task(asked))
    shutil.copy(asked.data / "red/0.png", asked.data / "blue/0.png")
    with pytest.raises(InputError, match="data has changed"):
        fit(*open_task(asked), CPU)


@pytest.mark.parametrize(
    "damage", ["model.safetensors", "optimizer.safetensors", "state.json", "SHA256SUMS", "bit", "gone"]
)
def test_a_damaged_checkpoint_is_skipped(asked, damage):
    stopped_at(5, Toy(stateful=True), asked)
    newest = Folder(asked.out).last_checkpoint()
    path = newest / (damage if damage not in ("bit", "gone") else "optimizer.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "bit" else content[: len(content) // 2])
    if damage == "gone":
        path.unlink()
    fit(Toy(stateful=True), asked, CPU)
    assert any(f"{newest.name} is damaged" in event["cause"] for event in read_events(asked.out, "warning"))
    assert [(event["step"], event["lost_steps"]) for event in read_events(asked.out, "resume")] == [(4, 1)]
    assert Folder(asked.out).outcome() == uninterrupted(Toy(stateful=True), asked)


def test_an_event_file_that_lost_its_end_is_repaired(asked):
    stopped_at(5, Toy(), asked)
    path = asked.out / "events.jsonl"
    path.write_bytes(path.read_bytes()[: path.read_bytes().index(b'"step": 3')])
    fit(Toy(), asked, CPU)
    assert [event["step"] for event in read_events(asked.out, "step")] == [1, 2, *range(6, 13)]


def test_a_checkpoint_opens_in_another_layout_and_with_another_optimizer_kernel(asked):
    stopped_at(4, Toy(), replace(asked, channels_last=False, fused_optimizer=False))
    resumed = fit(Toy(), replace(asked, channels_last=True, fused_optimizer=True), CPU)
    assert resumed["val_loss"] == pytest.approx(fit(Toy(), replace(asked, fresh=True), CPU)["val_loss"], rel=1e-3)


def test_a_time_limit_that_has_passed_still_makes_a_step(asked):
    for step in (1, 2):
        with pytest.raises(Paused):
            fit(Toy(), asked, CPU, stop=StopSignal(deadline=0))
        assert Folder(asked.out).summary()["steps"] == step


def test_a_run_folder_of_format_1_resumes_to_the_result_that_it_had(asked):
    """It was stopped at step 5 with torch 2.4, compiled. Never make it again: later versions must open this one."""
    shutil.copytree(FORMAT_1 / "run", asked.out)
    summary = fit(Toy(stateful=False), asked, CPU)
    assert read_events(asked.out, "resume")[0]["step"] == 5
    assert summary["val_loss"] == pytest.approx(
        json.loads((FORMAT_1 / "expected.json").read_text())["val_loss"], rel=1e-3
    )
