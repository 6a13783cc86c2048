"""A folder stands in for an Ubuntu host's root. apt is the real one, and so is the archive's signature."""

import pytest

from tests.support.archive import Archive
from torchkiln.clients import apt
from torchkiln.errors import BuilderError
from torchkiln.lock.locker import archive_url, resolve_debs, trusted_distribution
from torchkiln.lock.requests import system_request
from torchkiln.matrix.project import Project, host_platform

pytestmark = pytest.mark.ci

# In the form of python-apt-common's file.
TEMPLATE = """\
Suite: {{series}}
RepositoryType: deb
BaseURI: {url}/debian/

Suite: {{series}}-security
ParentSuite: {{series}}
BaseURI: {url}/security/
"""


@pytest.fixture
def ubuntu(small, tmp_path, monkeypatch):
    files = {"usr/lib/os-release": "ID=ubuntu\nVERSION_CODENAME=noble\n"}
    files["usr/share/python-apt/templates/Debian.info"] = TEMPLATE.format(url=small.site.url)
    for name, text in files.items():
        (tmp_path / "root" / name).parent.mkdir(parents=True)
        (tmp_path / "root" / name).write_text(text)
    monkeypatch.setattr(apt, "HOST_ROOT", tmp_path / "root")
    for name in ("host_distribution", "debian_distribution"):
        monkeypatch.setattr(apt, name, getattr(apt, name).__wrapped__)
    monkeypatch.setattr(apt.daemon, "inspect_or_pull", lambda image: pytest.fail(f"it asked for {image}"))
    return small


def test_debians_addresses_come_from_ubuntus_own_files(ubuntu):
    found = [archive_url(archive, None, None) for archive in ("apt", "apt_security")]
    assert found == [f"{ubuntu.site.url}/debian/", f"{ubuntu.site.url}/security/"]


@pytest.mark.skipif(not apt.host_has_apt(), reason="needs apt")
def test_debians_keys_come_from_the_locked_package_and_refuse_another_signer(ubuntu):
    project = Project.load(ubuntu.root)
    request, mirrors = system_request(project, "runtime", host_platform()), project.mirrors(["local"])
    assert "debian-archive-bookworm-automatic.gpg" in trusted_distribution(request, mirrors, ubuntu.store).keyrings
    archive = Archive(ubuntu.site.root)
    archive.offer_only("greeting", "1")
    archive.close()
    with pytest.raises(BuilderError, match="not signed"):
        resolve_debs(request, mirrors, ubuntu.store)
