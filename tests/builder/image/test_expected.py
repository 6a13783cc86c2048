"""torchkiln's own `images/expected.json`, checked without building anything."""

import shutil

import pytest

from tests.support.commands import CHECKOUT
from torchkiln.clients.store import Store
from torchkiln.errors import InputError
from torchkiln.image.builder import Builder
from torchkiln.image.records import EXPECTED_FILE, layer_names, read_expected
from torchkiln.matrix.project import Project, host_platform

pytestmark = pytest.mark.skipif(host_platform() != "x86_64", reason="the record is for x86_64")


def recipe_of(root, cell=None, flavor="runtime"):
    project = Project.load(root)
    return Builder(project, project.mirrors(["nowhere"]), Store(), locked=True).recipe(
        project.matrix.cell(cell), flavor
    )


def test_each_locked_cell_s_recorded_layers_have_the_current_inputs():
    locked = [lock.parent.name for lock in CHECKOUT.glob("lockfiles/*-cuda*/runtime-x86_64.txt")]
    recipes = [*(recipe_of(CHECKOUT, cell) for cell in locked), recipe_of(CHECKOUT, flavor="dev")]
    current = {each.tag: (each.cell_step.digest, layer_names(each.cell_step)) for each in recipes}
    recorded = {each.tag: (each.inputs, list(each.layers)) for each in read_expected(Project.load(CHECKOUT)).values()}
    assert recorded == current, "run `torchkiln build --record-layers` for each image that differs"


def test_the_runtime_and_the_image_s_variables_are_not_among_those_inputs(tmp_path, monkeypatch):
    for folder in ("images", "lockfiles", "runtime"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    seen = []

    def note():
        recipe = recipe_of(tmp_path)
        seen.append((recipe.cell_step.digest, recipe.final_step.digest))

    note()
    (tmp_path / "runtime/kiln/new.py").touch()
    note()
    monkeypatch.setattr("torchkiln.render._environment", lambda *_: {"NEW": "1"})
    note()
    assert [len(set(digests)) for digests in zip(*seen, strict=True)] == [1, 3]


@pytest.mark.parametrize(("text", "fix"), [('{"format": 3, "images": []}', "upgrade"), ('{"format": 2', "restore")])
def test_a_newer_or_damaged_record_is_refused(tmp_path, text, fix):
    project = Project(tmp_path, Project.load(CHECKOUT).matrix)
    project.images.mkdir()
    (project.images / EXPECTED_FILE).write_text(text)
    with pytest.raises(InputError, match=fix):
        read_expected(project)
