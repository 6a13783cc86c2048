import time

import pytest

from kiln.jobs import recorder
from kiln.rundir import completeness
from kiln.rundir import folder as command_folder
from tests.support.s3 import s3, s3_server  # noqa: F401


@pytest.fixture
def later(monkeypatch):
    """How many seconds after its last write a folder is looked at. The tests' saves follow each other at once."""
    seconds = [5]
    for module in (command_folder, recorder):
        monkeypatch.setattr(module, "file_system_time", lambda folder: time.time_ns())
    monkeypatch.setattr(completeness, "file_system_time", lambda folder: time.time_ns() + int(seconds[0] * 10**9))
    monkeypatch.setattr(completeness, "_PAUSE_BETWEEN_RANKS", 0)
    return seconds
