"""A score belongs to the weights and the data at hand."""

import shutil
from dataclasses import replace

import pytest

from kiln.checkpoints import CheckpointDir
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.training import CPU, contents, read_events, write_images


@pytest.fixture
def finished(tmp_path):
    """The best weights are an early epoch's."""
    paths = {"data": write_images(tmp_path / "train"), "val": write_images(tmp_path / "val", each=4, seed=1)}
    asked = Settings(**paths, model="small-cnn", image_size=8, epochs=8, batch_size=6, out=tmp_path / "run")
    assert fit(*open_task(asked), CPU)["val_accuracy"] == 1
    return replace(asked, allow_changes=True)


def swap_red_and_blue(folder):
    (folder / "red").rename(folder / "aside")
    (folder / "blue").rename(folder / "red")
    (folder / "aside").rename(folder / "blue")


def test_a_finished_run_is_scored_again_on_relabeled_data(finished):
    swap_red_and_blue(finished.val)
    for _ in range(2):
        assert fit(*open_task(finished), CPU)["val_accuracy"] == pytest.approx(1 / 3)
    assert any("no step left" in event["cause"] for event in read_events(finished.out, "warning"))


def test_a_longer_run_never_returns_weights_for_their_old_score(finished):
    swap_red_and_blue(finished.val)
    summary = fit(*open_task(replace(finished, epochs=9)), CPU)
    assert summary["val_accuracy"] == pytest.approx(1 / 3)
    assert all(name >= "step-0000000048" for name in CheckpointDir(finished.out / "checkpoints").by_score())


def test_new_training_labels_drop_the_best_weights_and_a_new_learning_rate_does_not(finished):
    assert fit(*open_task(replace(finished, epochs=9, lr=1e-9)), CPU)["val_accuracy"] == 1
    assert CheckpointDir(finished.out / "checkpoints").by_score()[0] <= "step-0000000054-validated"
    assert not any("no longer count" in event["message"] for event in read_events(finished.out, "note"))
    swap_red_and_blue(finished.data)
    assert fit(*open_task(replace(finished, epochs=12, lr=0.02)), CPU)["kept_step"] >= 54


@pytest.mark.parametrize(("change", "said"), [(shutil.copytree, "another model"), (shutil.move, "was number 1")])
def test_a_change_that_cannot_be_allowed_leaves_the_run_as_it_was(finished, change, said):
    before = contents(finished.out)
    for folder in (finished.data, finished.val):
        change(folder / "blue", folder / "yellow")
    with pytest.raises(InputError, match=said):
        fit(*open_task(replace(finished, epochs=20)), CPU)
    assert contents(finished.out) == before
