"""The tiers. A test with no tier's marker is in the first, and `release` wins over `ci`."""

import os
from pathlib import Path

import pytest

os.environ["KILN_PROGRESS_AFTER"] = "inf"  # or what a command prints would depend on the load
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would spin on the other worker's core

# What `make test` does not provide: Docker, downloaded packages, an S3 server.
_LATER_FIXTURES = {"daemon", "small", "s3_server"}


def _is_in_first_tier(item):
    return not item.get_closest_marker("ci") and not item.get_closest_marker("release")


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU may lack what the other tests import."""
    is_other = collection_path.parent == Path(__file__).parent and collection_path.name != "gpu"
    return (config.getoption("markexpr") == "gpu" and is_other) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Without -m, a folder stands for its first tier, and a file or a test that is named runs whatever its tier."""
    for item in items:
        if "daemon" in item.fixturenames:  # these share its images, so they run one after another
            item.add_marker(pytest.mark.xdist_group("docker"))
    if not config.getoption("markexpr"):
        named = {(config.invocation_params.dir / word.partition("::")[0]).resolve() for word in config.args}
        later = {item for item in items if not _is_in_first_tier(item) and item.path.resolve() not in named}
        config.hook.pytest_deselected(items=list(later))
        items[:] = [item for item in items if item not in later]


def pytest_runtest_setup(item):
    """So that a missing marker also fails on a machine that has everything."""
    if _is_in_first_tier(item) and (needs := _LATER_FIXTURES.intersection(item.fixturenames)):
        pytest.fail(f"`make test` cannot provide {', '.join(sorted(needs))}: mark this test ci or release", False)
