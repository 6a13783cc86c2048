"""Fixtures for the runtime's tests, none of which contacts a model hub."""

import os
from pathlib import Path

import pytest

from tests.runtime.training import write_pictures


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in list(os.environ):
        if name.startswith(("KILN_", "PYTORCH_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def pictures(tmp_path: Path) -> Path:
    """Three class folders of twelve pictures."""
    return write_pictures(tmp_path / "pictures")
