from pathlib import Path

import pytest


def pytest_ignore_collect(collection_path, config):
    """A machine with a card may lack what the other tests import."""
    is_other = collection_path.parent == Path(__file__).parent and collection_path.name != "gpu"
    return (config.getoption("markexpr") == "gpu" and is_other) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that use the daemon share its images, so they run one after another."""
    for item in items:
        if "daemon" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("docker"))
