import pytest

from tests.support.commands import torchkiln
from tests.support.fixtures import closed_world, daemon, small, tidy_images  # noqa: F401


@pytest.fixture(scope="session")
def image(daemon):  # noqa: F811
    """The real default image. It stays afterwards, since `make run` uses the same one."""
    return torchkiln("build", "--json").json()[0]["tag"]
