"""Seeds the generators that other people's code draws on."""

import random

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Python's, numpy's and torch's on the CPU. Cheap enough to call for every sample."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_from(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])
