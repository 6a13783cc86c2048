"""`prune` looks at the whole daemon, so what it finds is checked, and only the test's own images are removed."""

import pytest

from tests.support.commands import docker, inspect
from tests.support.small import NAME, NEW, OLD
from torchkiln.clients.store import Store
from torchkiln.image.oci import BlobCache
from torchkiln.image.prune import Unused, find_unused, remove_unused
from torchkiln.matrix.project import Project


@pytest.mark.ci
def test_only_torchkilns_unused_images_and_files_are_removed(small, tidy_images):
    name = f"{NAME}-prune"
    small.edit(f'name = "{NAME}"', f'name = "{name}"')
    small.publish("torch", "2.0.0", files={"torch/only_here.py": ""})
    small("build", "--all").ok()
    old_torch = next(wheel for wheel in small.locks(OLD).wheels.entries if wheel.name == "torch")
    # Built on ours, so it has our labels, and even our name.
    container = docker("create", f"{name}:{NEW}-runtime").ok().out.strip()
    docker("commit", container, f"{name}:someones-own").ok()
    docker("rm", container).ok()
    docker("tag", f"{name}:{NEW}-runtime", f"{name}:for-the-paper").ok()
    before = set(small("prune", "--dry-run", "--json").json()["images"])
    assert not [image for image in before if image.startswith(name)]

    old_layers, new_layers = (set(inspect(f"{name}:{cell}-runtime")["RootFS"]["Layers"]) for cell in (OLD, NEW))
    assert BlobCache(small.store).find(min(old_layers - new_layers))
    small.edit('torch = "2.0.0"', 'torch = "1.9.0"')
    small.lock_file(OLD).unlink()
    found = find_unused(Project.load(small.root), small.store, everything=False)
    own = sorted(set(found.images) - before)
    assert [image.rpartition("-")[0] for image in own] == [
        "torchkiln-stage:libraries",
        "torchkiln-stage:torch",
        f"{name}:{OLD}",
    ]
    remove_unused(Unused(own, found.files))
    assert sorted(docker("images", "--format={{.Tag}}", name).out.split()) == [
        f"{NEW}-runtime",
        "for-the-paper",
        "someones-own",
    ]
    assert not any(map(BlobCache(small.store).find, old_layers - new_layers))
    assert all(map(BlobCache(small.store).find, new_layers - old_layers))
    assert not small.store.has(old_torch.sha256)
    assert "download" not in small("fetch", "--mirror", "nowhere").ok().err


def test_the_cache_is_never_a_folder_that_holds_the_users_work(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path))
    assert Store().root == tmp_path / "torchkiln"
