import os
import sys
import threading
import traceback
from pathlib import Path

import pytest

os.environ["KILN_PROGRESS_AFTER"] = "inf"  # or what a command prints would depend on the load

_STARTS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "tests.forkserver"}
_NEED_DOWNLOADS = {"small", "s3_server"}  # fixtures; only `make test` downloads what they use


def pytest_addoption(parser):
    parser.addoption("--no-subprocess", action="store_true", help="skip tests that need Docker or start a process")


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU may lack what the other tests import."""
    is_other = collection_path.parent == Path(__file__).parent and collection_path.name != "gpu"
    return (config.getoption("markexpr") == "gpu" and is_other) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that use the daemon share its images, so they run one after another."""
    for item in items:
        if "daemon" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("docker"))
            if config.getoption("no_subprocess"):
                item.add_marker(pytest.mark.skip(reason="needs Docker"))
        if config.getoption("no_subprocess") and _NEED_DOWNLOADS.intersection(item.fixturenames):
            item.add_marker(pytest.mark.skip(reason="needs the downloads of `make test`"))
    if config.getoption("no_subprocess"):
        sys.addaudithook(_skip_at_a_start)


def _skip_at_a_start(event, arguments):
    """Nobody has to mark such tests. A library that runs a program as it is imported is let through."""
    if event in _STARTS and threading.current_thread() is threading.main_thread():
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        if "_find_and_load" not in callers and callers & {"pytest_runtest_setup", "pytest_runtest_call"}:
            pytest.skip("starts a process")
