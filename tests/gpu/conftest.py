"""Tests that need an NVIDIA GPU, or else get an emulated one. They need no Docker or network: `pytest -m gpu`."""

from tests.emulator.plugin import pytest_configure  # noqa: F401
