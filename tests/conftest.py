import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that use the daemon share its images, so they run one after another."""
    for item in items:
        if "daemon" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("docker"))
