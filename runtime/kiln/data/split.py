"""Holds out part of the data for validation."""

import numpy as np


def hold_out(labels: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Indexes to train and to validate on. Each class gives its share; a class of one sample only trains."""
    rng = np.random.default_rng(seed)
    held = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        count = min(len(members) - 1, max(1, round(share * len(members))))
        held[rng.choice(members, count, replace=False)] = True
    return np.flatnonzero(~held), np.flatnonzero(held)
