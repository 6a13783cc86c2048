"""Fixtures for the runtime's tests, none of which contacts a model hub."""

import os
from pathlib import Path

import pytest

from tests.runtime.training import write_images


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> None:
    for name in list(os.environ):
        if name.startswith(("KILN_", "PYTORCH_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def image_folder(tmp_path: Path) -> Path:
    """Three class folders of twelve images."""
    return write_images(tmp_path / "pictures")
