"""Holds out part of the data for validation."""

import numpy as np


def hold_out(
    labels: np.ndarray, fraction: float, seed: int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation indexes, stratified by class.

    Samples of one group stay in the same split. A class with a single group goes to the training split.
    """
    _, first, group_of = np.unique(
        np.arange(len(labels)) if groups is None else groups, return_index=True, return_inverse=True
    )
    rng = np.random.default_rng(seed)
    held = np.zeros(len(first), dtype=bool)
    by_class = np.argsort(labels[first], kind="stable")
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[first][by_class])) + 1):
        count = min(len(members) - 1, max(1, round(fraction * len(members))))
        held[rng.choice(members, count, replace=False)] = True
    return np.flatnonzero(~held[group_of]), np.flatnonzero(held[group_of])
