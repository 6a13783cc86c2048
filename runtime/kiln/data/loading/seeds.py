"""Seeds, saves and restores the global RNGs, which user and library code rely on."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Seeds Python, numpy and torch on the CPU. Cheap enough to call for every sample."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def random_state() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    numpy = (kind, np.asarray(keys, np.int64), *rest)  # older safetensors has no uint32
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state()}


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])


@contextmanager
def random_state_kept() -> Iterator[None]:
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


def seed_from(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])
