"""A key that an earlier run lacks is not compared, so a renamed key would let changed data resume in silence."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kiln.errors import InputError
from kiln.migrations import current_facts
from kiln.rundir.records import differences, has_same_scoring, identity_of
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from kiln.trainer.session import resumed_spec
from tests.runtime.toy import Toy
from tests.runtime.training import CPU, read_events, read_json, stopped_at, write_images

IDENTITY = Path(__file__).with_name("identity.json")
"""Written by the first release of format 1 for the settings below. Never make it again."""
FORMAT_1 = Path(__file__).parents[1] / "runtime/rundir/format-1/run"


@pytest.fixture
def released(tmp_path):
    data, out = write_images(tmp_path / "images"), tmp_path / "run"
    settings = Settings(data=data, model="small-cnn", image_size=8, epochs=2, out=out, cache=tmp_path / "cache")
    stopped_at(1, *open_task(replace(settings, flip=True)))
    assert read_json(out / "identity.json")["facts"].keys() >= current_facts(read_json(IDENTITY)["facts"], {}).keys()
    shutil.copy(IDENTITY, out)
    return settings


def test_a_released_run_resumes_with_the_same_data(released):
    assert fit(*open_task(released, resumed_spec(released)), CPU)["status"] == "done"
    assert read_events(released.out, "resume")[0]["step"] == 1


def test_a_released_run_refuses_changed_data(released):
    shutil.copy(released.data / "red/0.png", released.data / "blue/0.png")
    with pytest.raises(InputError, match="data has changed"):
        fit(*open_task(released, resumed_spec(released)), CPU)


@pytest.mark.parametrize(
    ("change", "said"),
    [({"warmup_steps": 2}, "--warmup-steps was not given"), ({"max_grad_norm": 2.0}, "--max-grad-norm was")],
)
def test_a_released_run_refuses_changed_settings(released, change, said):
    with pytest.raises(InputError, match=said):
        fit(*open_task(replace(released, **change)), CPU)


def test_dropping_a_newer_setting_is_a_change_that_keeps_the_scores():
    with_it, without = (identity_of(Settings(warmup_steps=steps), steps=9, data={}) for steps in (2, None))
    assert differences(with_it, without) == ["--warmup-steps was 2, and is now not given"]
    assert has_same_scoring(with_it, without)
    assert has_same_scoring(without, with_it)


def test_a_label_that_the_first_release_spelled_with_a_point_is_the_same_class():
    earlier, now, other = ({"steps": 9, "facts": {"classes": ["2", label]}} for label in ("1.500", "1,500", "1,600"))
    assert (differences(earlier, now), len(differences(earlier, other))) == ([], 1)


def test_a_released_run_of_a_custom_task_refuses_more_samples(tmp_path):
    settings = Settings(out=shutil.copytree(FORMAT_1, tmp_path / "run"), epochs=4, keep_weights="last")
    with pytest.raises(InputError, match="training samples was 20, and is now 21"):
        fit(Toy(21), settings, CPU)
