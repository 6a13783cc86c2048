"""Downsamples curves of any length to a few hundred points."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

MOST_POINTS = 300


@dataclass(frozen=True)
class Series:
    label: str
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray
    """The extremes of what each point stands for, so that no spike is lost."""


def condensed(label: str, x: ArrayLike, y: ArrayLike) -> Series:
    xs, ys = np.asarray(x, float), np.asarray(y, float)
    xs, ys = xs[np.isfinite(ys)], ys[np.isfinite(ys)]
    if len(xs) <= MOST_POINTS:
        return Series(label, xs, ys, ys, ys)
    starts = np.linspace(0, len(xs), MOST_POINTS, endpoint=False).astype(int)
    counts = np.diff(starts, append=len(xs))
    x_means, y_means = (np.add.reduceat(values, starts) / counts for values in (xs, ys))
    return Series(label, x_means, y_means, np.minimum.reduceat(ys, starts), np.maximum.reduceat(ys, starts))


def rate(label: str, x: np.ndarray, amounts: np.ndarray, seconds: np.ndarray) -> Series:
    """Divides sums by sums: a mean of rates would overweight the fastest steps."""
    x, amounts, seconds = (values[seconds > 0] for values in (x, amounts, seconds))
    if not len(x):
        return condensed(label, [], [])
    starts = np.linspace(0, len(x), min(max(len(x) // 5, 1), MOST_POINTS // 3), endpoint=False).astype(int)
    middles = np.add.reduceat(x, starts) / np.diff(starts, append=len(x))
    return condensed(label, middles, np.add.reduceat(amounts, starts) / np.add.reduceat(seconds, starts))


NOTHING = condensed("", [], [])
