import pytest

from tests.support.commands import inspect
from tests.support.small import NEW, TAG, Small, fill_index
from tests.support.web import serve


@pytest.fixture(scope="module")
def built(tmp_path_factory, tidy_images):
    """The small matrix, built once. It starts unlocked, so the first build locks it."""
    folder = tmp_path_factory.mktemp("built")
    fill_index(folder / "site")
    with serve(folder / "site") as site:
        small = Small.create(folder, site)
        (report,) = small("build", "--json").json()
        assert report == {"cell": NEW, "tag": TAG, "image_id": inspect(TAG)["Id"]}
        yield small
