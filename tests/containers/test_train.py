"""`docker run IMAGE train`, in the real default image."""

import json
import os

import pytest
from PIL import Image

from tests.faults.runs import Folder
from tests.support.commands import docker

pytestmark = pytest.mark.ci


def train(image, *options, arguments=()):
    return docker("run", "--rm", "--network=none", *options, image, "train", "--json", *arguments)


def test_plain_train_learns_the_digits_and_warns_that_the_result_will_vanish(image):
    result = train(image)
    summary = result.json()
    assert (summary["status"], summary["val_accuracy"] >= 0.97) == ("done", True)
    assert "container" in result.err


def test_two_ranks_train_and_so_does_a_script(image, tmp_path):
    """The image's Python is built for an old glibc, and lacks calls that the tests' Python has."""
    (tmp_path / "ranks.py").write_text("import os\nopen(f'rank-{os.environ[\"RANK\"]}', 'w')")
    run = ["run", "--rm", "--network=none", f"--user={os.getuid()}", f"--volume={tmp_path}:/workspace", image, "train"]
    docker(*run, "--nproc-per-node=2", "--out=run", "--max-steps=2").ok()
    assert [start["ranks"] for start in Folder(tmp_path / "run").events("start")] == [2]
    docker(*run, "--torchrun", "--nproc-per-node=2", "--out=script", "ranks.py").ok()
    assert sorted(path.name for path in tmp_path.glob("rank-*")) == ["rank-0", "rank-1"]


@pytest.mark.release
def test_any_user_on_a_read_only_root_with_the_entry_point_replaced(image, tmp_path):
    tmp_path.chmod(0o777)
    options = ["--user=12345", "--read-only", f"--volume={tmp_path}:/workspace", "--entrypoint=train"]
    docker("run", "--rm", "--network=none", *options, image, "--out=run", "--epochs=1").ok()
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "done"
    assert (tmp_path / "run/model.safetensors").stat().st_uid == 12345


@pytest.mark.release
def test_images_load_within_dockers_default_shared_memory(image, tmp_path):
    """Two batches of 256 images at 224 pixels are more than its 64 MB."""
    for number in range(700):
        folder = tmp_path / ("red", "blue")[number % 2]
        folder.mkdir(exist_ok=True)
        Image.new("RGB", (40, 40 + number % 50), folder.name).save(folder / f"{number}.jpg")
    arguments = ["--data=/data", "--model=test_resnet", "--no-pretrained", "--image-size=224", "--batch-size=256"]
    options = ["--user=12345", "--cpus=1", f"--volume={tmp_path}:/data:ro"]
    tmp_path.chmod(0o755)
    assert train(image, *options, arguments=[*arguments, "--max-steps=2"]).json()["steps"] == 2


@pytest.mark.release
@pytest.mark.parametrize(
    ("options", "arguments", "words"),
    [
        ([], ["--data=/nowhere"], "/nowhere"),
        (["--user=12345"], ["--out=/usr/run"], "/usr"),
        (["--read-only"], [], "/workspace"),
    ],
    ids=["missing data", "unwritable output", "read-only root"],
)
def test_bad_input(image, options, arguments, words):
    train(image, *options, arguments=arguments).refused(2, words)


@pytest.mark.release
def test_a_full_disk(image):
    result = train(image, "--tmpfs=/small:size=16k", arguments=["--out=/small/run", "--epochs=1"])
    result.refused(1, "full")
