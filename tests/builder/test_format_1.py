"""The matrix, and the default cell's locks and digest, as format 1 wrote them."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from tests.support.commands import docker
from tests.support.small import TAG
from torchkiln.clients.store import Store
from torchkiln.image.builder import Builder
from torchkiln.image.records import ExpectedLayers, read_expected, record_expected
from torchkiln.lockfile import Deb, read_lock
from torchkiln.matrix.project import Project, host_platform

FORMAT_1 = Path(__file__).with_name("format-1")


def apt_of(root):
    return json.dumps(tomllib.loads((root / "images/matrix.toml").read_text())["flavors"]["runtime"]["apt"])


def test_its_locks_are_current_for_its_matrix(tmp_path):
    project = Project.load(FORMAT_1)
    builder = Builder(project, project.mirrors(["nowhere"]), Store(tmp_path), locked=True)
    recipe = builder.recipe(project.matrix.cell(), platform="x86_64")
    versions = {entry.name: entry.version for step in recipe.final_step.build_order() for entry in step.downloads}
    assert (recipe.tag, versions["torch"]) == ("torchkiln:2.14.1-cuda13.0-runtime", "2.14.1")


def test_its_recorded_digest_opens_and_stays_when_another_is_recorded(tmp_path):
    project = Project.load(shutil.copytree(FORMAT_1, tmp_path / "project"))
    ((key, image),) = read_expected(project).items()
    assert (key, image.digest[:7], len(image.layers)) == (
        ("torchkiln:2.14.1-cuda13.0-runtime", "x86_64"),
        "sha256:",
        11,
    )
    other = ExpectedLayers(tag="other", platform="x86_64", inputs="0", layers={})
    record_expected(project, other)
    assert read_expected(project) == {key: image, ("other", "x86_64"): other}


@pytest.mark.release
@pytest.mark.skipif(host_platform() != "x86_64", reason="its locks are for x86_64")
def test_its_base_python_and_tools_build_under_small_wheels(small, tidy_images):
    debs = read_lock(FORMAT_1 / "lockfiles/system/runtime-x86_64.txt", Deb).entries
    if not all(small.store.has(deb.sha256) for deb in debs):
        pytest.skip("the current locks have newer Debian packages than these, and the tests download nothing")
    shutil.rmtree(small.root / "lockfiles")
    shutil.copytree(FORMAT_1 / "lockfiles", small.root / "lockfiles")
    small.edit(apt_of(small.root), apt_of(FORMAT_1))
    before = {path: path.read_bytes() for path in (small.root / "lockfiles").rglob("*.txt")}
    small("build").ok()
    assert docker("run", "--rm", "--network=none", TAG, "tiny").ok().out == "tiny\n"
    assert {path: path.read_bytes() for path in before} == before
