"""AutoDL's and SCNet's disks, as folders of a made-up home."""

import os
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

from kiln.data.files import cache_folder
from kiln.rundir.folder import disk_space_warning, ephemeral_disk_warning, output_dir_of
from kiln.settings import Settings
from kiln.system.environment import place_model_caches
from tests.runtime.commands import kiln, kiln_json
from tests.runtime.training import write_images

ORDINARY = {"AutoDLContainerUUID": "a", "AutoDLRegion": "west-B"}
ELASTIC = {"AutoDLContainerUUID": "a"}


@pytest.fixture
def rent(tmp_path, monkeypatch):
    def machine(disks, variables):
        monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "PATH": os.environ["PATH"], **variables})
        for disk in disks.split():
            (tmp_path / disk).mkdir()
        monkeypatch.chdir(tmp_path)

    return machine


@pytest.mark.parametrize(
    ("disks", "variables", "runs", "models", "is_lost"),
    [
        ("autodl-tmp autodl-fs autodl-pub", ORDINARY, "autodl-tmp", "autodl-tmp", False),
        ("autodl-fs autodl-pub", {}, "autodl-fs", "autodl-fs", False),
        ("autodl-pub", ORDINARY, "", None, False),
        ("autodl-tmp autodl-fs", ELASTIC, "autodl-fs", "autodl-tmp", False),
        ("autodl-tmp", ELASTIC, "", "autodl-tmp", True),
        ("private_data public_data", {}, "private_data", "private_data", False),
        ("private_data", {}, "", None, False),
    ],
)
def test_defaults(rent, tmp_path, monkeypatch, disks, variables, runs, models, is_lost):
    rent(disks, variables)
    monkeypatch.setattr("kiln.rundir.folder._mounts", lambda: "overlay / overlay rw 0 0")
    monkeypatch.setattr("kiln.rundir.folder._CONTAINER_FILES", ())
    assert (out := output_dir_of(Settings())).absolute() == tmp_path / runs / "runs/digits-small-cnn"
    assert bool(ephemeral_disk_warning(out)) == is_lost
    place_model_caches()
    assert os.environ.get("HF_HUB_CACHE") == (models and f"{tmp_path}/{models}/.cache/huggingface/hub")
    assert "autodl-fs" not in str(cache_folder(None))


def test_what_the_user_has_chosen_or_begun_stays(rent, tmp_path, monkeypatch):
    rent("private_data public_data", {"HF_HOME": "/models"})
    monkeypatch.setattr("kiln.rundir.folder._mounts", lambda: "overlay / overlay rw 0 0")
    (tmp_path / ".cache/torch/hub").mkdir(parents=True)
    place_model_caches()
    assert not {"HF_HUB_CACHE", "TORCH_HOME"} & set(os.environ)
    (tmp_path / "private_data/.cache/torch/hub").mkdir(parents=True)
    place_model_caches()
    assert "private_data" in os.environ["TORCH_HOME"]
    (earlier := Path("runs/digits-small-cnn")).mkdir(parents=True)
    (earlier / "settings.json").touch()
    assert output_dir_of(Settings()) == earlier
    (study := Path("runs/task-tune")).mkdir()
    (study / "study.json").touch()
    assert Path(f"{output_dir_of(Settings(task=Path('task.py')))}-tune") == study
    assert "private_data" in ephemeral_disk_warning(earlier).fix
    monkeypatch.chdir("private_data")
    assert output_dir_of(Settings()) == earlier


def test_checkpoints_that_will_not_fit_are_warned_of(tmp_path):
    free = shutil.disk_usage(tmp_path).free
    assert "will fill" in disk_space_warning(tmp_path, free // 3, kept=2).cause
    assert disk_space_warning(tmp_path, free // 8, kept=2) is None


def test_a_run_on_autodl_is_on_the_data_disk_and_in_its_tensorboard(tmp_path):
    (tmp_path / "autodl-tmp").mkdir()
    options = {"cwd": tmp_path, "HOME": str(tmp_path)}
    kiln("train", "--max-steps=3", "--tensorboard", **options)
    assert [run["path"] for run in kiln_json("runs", "list", **options)] == [
        f"{tmp_path}/autodl-tmp/runs/digits-small-cnn"
    ]
    assert kiln_json("runs", "show", "digits-small-cnn", **options)["state"] == "done"
    image = write_images(tmp_path / "new", each=1) / "red/0.png"
    assert "0.png" in kiln("predict", "runs/digits-small-cnn", image, **options).stdout
    board = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "tf-logs")).Reload()
    assert len(board.Tensors("digits-small-cnn", "train/loss")) == 3
