"""Tests that need an NVIDIA GPU. They run from a bare checkout, with no Docker or network: `pytest -m gpu`."""

from functools import cache

import pytest


@cache
def _has_gpu() -> bool:
    # torch is asked, not the runtime's probe: a probe that misses a GPU must fail these tests, not skip them.
    import torch

    return torch.cuda.device_count() > 0


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")
