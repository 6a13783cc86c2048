"""Fixtures of the builder's and the containers' tests."""

import os

import pytest

from tests.support.commands import docker
from tests.support.small import NAME, Small, fill_index, profile
from tests.support.web import dead_address, serve
from torchkiln.clients import daemon as daemon_client
from torchkiln.errors import MachineError


@pytest.fixture(scope="session", autouse=True)
def closed_world(tmp_path_factory):
    """Whatever a test forgets to point at a server of its own goes to a port that refuses it."""
    home = tmp_path_factory.mktemp("settings")
    with dead_address() as nowhere, pytest.MonkeyPatch.context() as patch:
        (home / "torchkiln").mkdir(exist_ok=True)
        (home / "torchkiln/mirrors.toml").write_text(profile("nowhere", f"http://{nowhere}"))
        patch.setenv("XDG_CONFIG_HOME", str(home))
        patch.setenv("DOCKER_CONFIG", str(home / "docker"))
        patch.setenv("TORCHKILN_MIRROR", "nowhere")
        patch.setenv("PIP_INDEX_URL", f"http://{nowhere}/simple")
        for name in ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL", "UV_INDEX", "TORCHKILN_MATRIX", "TORCHKILN_REGISTRY"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def daemon():
    try:
        daemon_client.connect()
    except MachineError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(error.cause)


@pytest.fixture(scope="module")
def tidy_images(daemon):
    """Removes the tests' images and the stages under them, but for the real base and Python, which all images share."""
    yield
    tags = docker("images", "--format", "{{.Repository}}:{{.Tag}}", "torchkiln*").ok().out.split()
    layers = {tag: found["RootFS"]["Layers"] for tag in tags if (found := daemon_client.inspect(tag))}
    own = [tag for tag in layers if tag.startswith(NAME)]
    for tag, chain in layers.items():
        is_under_ours = len(chain) > 2 and any(layers[image][: len(chain)] == chain for image in own)
        if tag in own or (tag.startswith("torchkiln-stage:") and is_under_ours):
            daemon_client.remove(tag)


@pytest.fixture
def small(tmp_path):
    fill_index(tmp_path / "site")
    with serve(tmp_path / "site") as site:
        yield Small.create(tmp_path, site)
