"""A custom base image, with system packages from a real apt archive that later drops one."""

import shutil

import pytest

from tests.support.archive import Archive
from tests.support.commands import docker, inspect
from tests.support.small import NAME, NEW, Small, fill_index, profile
from tests.support.web import serve
from torchkiln.clients import apt
from torchkiln.clients.store import Store
from torchkiln.image.builder import Builder
from torchkiln.lock.locker import resolve_debs
from torchkiln.lock.requests import system_request
from torchkiln.matrix.project import Project, host_platform

pytestmark = pytest.mark.release

BASE, TAG = f"{NAME}-base:1", f"{NAME}-own:{NEW}-runtime"


@pytest.fixture(scope="module")
def moved_on(tmp_path_factory, tidy_images):
    """Locked to greeting 1, which only the snapshot still has. Our own system layer stands in for a stock image."""
    folder = tmp_path_factory.mktemp("own")
    fill_index(folder / "site")
    archive = Archive(folder / "site")
    with serve(folder / "site") as site:
        small = Small.create(folder, site)
        small("build").ok()
        container = docker("create", recipe_of(small).final_step.build_order()[1].tag).ok().out.strip()
        docker("cp", archive.key, f"{container}:/etc/apt/trusted.gpg.d/").ok()
        docker("commit", "--change", "ENTRYPOINT []", container, BASE).ok()
        docker("rm", container).ok()
        small.edit(f'name = "{NAME}"', f'name = "{NAME}-own"\nbase = "{BASE}"')
        small.edit('apt = ["', 'apt = ["greeting", "')
        archive.offer_only("greeting", "1")
        small("lock", NEW).ok()
        shutil.copytree(site.root / "debian", site.root / "snapshot")
        small.append(profile("with-snapshot", site.url, apt_snapshot=[f"{site.url}/snapshot"]))
        archive.offer_only("greeting", "2")
        archive.close()
        yield small


def recipe_of(small):
    project = Project.load(small.root)
    return Builder(project, project.mirrors(["local"]), Store(small.cache)).recipe(project.matrix.cell())


def test_only_what_the_base_lacks_is_locked(moved_on):
    assert moved_on.locks().system.pins == ["greeting==1"]


def test_a_host_without_apt_resolves_in_a_container(moved_on, monkeypatch, tmp_path):
    monkeypatch.setattr(apt, "host_has_apt", lambda: False)
    monkeypatch.setenv("TORCHKILN_DEBIAN_IMAGE", BASE)
    project = Project.load(moved_on.root)
    request = system_request(project, "runtime", host_platform())
    assert resolve_debs(request, project.mirrors(["local"]), Store(tmp_path)).pins == ["greeting==2"]


def test_an_unknown_system_package(moved_on, tmp_path):
    other = Small(shutil.copytree(moved_on.root, tmp_path / "project"), moved_on.cache, moved_on.site)
    other.edit('"greeting"', '"greting"')
    other("lock").refused(2, "apt has no package greting")


def test_a_dropped_package_is_refused_or_replaced_with_a_warning_or_taken_from_a_snapshot(moved_on):
    moved_on("build", "--locked").refused(1, "greeting_1_all.deb is unavailable", "--upgrade-package greeting")
    assert "as off-lock" in moved_on("fetch").ok().err
    assert "as off-lock" in moved_on("build", "--mirror", "nowhere").ok().err
    assert inspect(TAG)["Config"]["Labels"]["io.torchkiln.off-lock"] == "true"
    assert docker("run", "--rm", TAG, "sh", "-c", "tiny; cat /usr/share/greeting/version").ok().out == "tiny\n2"
    moved_on("push", "--registry", f"{moved_on.site.url}/team").refused(2, "is off-lock", "--allow-off-lock")
    assert "as off-lock" not in moved_on("fetch", "--locked", "--mirror", "with-snapshot").ok().err
    assert moved_on.store.has(moved_on.locks().system.entries[0].sha256)
