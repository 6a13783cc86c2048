"""How the real default image and the builder reach a user."""

import shutil
import sys
import sysconfig

import pytest
import uv

from tests.support.commands import CHECKOUT, call, docker, inspect, torchkiln
from tests.support.registry import registry

pytestmark = pytest.mark.release


@pytest.fixture
def copy_of_the_matrix(tmp_path):
    """Pushing records digests beside the matrix, which must not be the checkout's."""
    for name in ("images", "lockfiles"):
        shutil.copytree(CHECKOUT / name, tmp_path / "project" / name)
    return tmp_path / "project"


def test_pushed_removed_and_pulled_by_digest(image, copy_of_the_matrix, tmp_path):
    image_id = inspect(image)["Id"]
    with registry(tmp_path / "registry") as address:
        (pushed,) = torchkiln(
            "push", "--registry", f"{address}/team", "--allow-off-lock", "--json", cwd=copy_of_the_matrix
        ).json()
        docker("rmi", image).ok()
        by_digest = f"{address}/team/torchkiln@{pushed['digest']}"
        docker("pull", by_digest).ok()
    shutil.rmtree(tmp_path / "registry")
    docker("tag", by_digest, image).ok()
    assert inspect(by_digest)["Id"] == image_id
    docker("rmi", by_digest).ok()


def test_the_wheel_runs_the_same_image_from_outside_the_checkout(image, tmp_path):
    image_id = inspect(image)["Id"]
    offline = ["--offline", "--python", sys.executable]
    call(uv.find_uv_bin(), "build", "--no-build-isolation", *offline, "--out-dir", tmp_path, CHECKOUT).ok()
    (wheel,) = tmp_path.glob("*.whl")
    call(uv.find_uv_bin(), "pip", "install", "--no-deps", *offline, "--target", tmp_path / "site", wheel).ok()
    # -S keeps the checkout's editable install out of sight.
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}", "HF_HOME": str(tmp_path / "models")}
    (tmp_path / "work").mkdir()
    command = [sys.executable, "-S", "-m", "torchkiln", "run", "--", "train", "--epochs=1", "--out=run"]
    call(*command, cwd=tmp_path / "work", env=env).ok()
    assert (tmp_path / "work/run/model.safetensors").exists()
    assert inspect(image)["Id"] == image_id
