"""Lays a line chart out, in the units of its SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kiln.report.series import Series

LEFT, RIGHT, TOP, BOTTOM = 46, 348, 8, 168
_MOST_DOTS = 40
_LOG_FROM_RATIO = 50


@dataclass(frozen=True)
class Line:
    label: str
    color: int
    points: str
    band: str
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[float]


def draw(
    title: str, series: Sequence[Series], *, x_name: str = "step", from_zero: bool = False, marks: Sequence[float] = ()
) -> Chart | None:
    """A series' index sets its color, so a run has the same one in every chart. None if there is nothing to show."""
    shown = {color: each for color, each in enumerate(series) if len(each.x)}
    if not shown:
        return None
    with_bands = len(shown) == 1
    xs = np.concatenate([each.x for each in shown.values()])
    ys = np.concatenate(
        [part for each in shown.values() for part in ((each.low, each.high) if with_bands else [each.y])]
    )
    is_log = not from_zero and ys.min() > 0 and ys.max() > _LOG_FROM_RATIO * ys.min()
    across = _Axis(0, xs.max(), LEFT, RIGHT, rounded=False, whole=x_name == "step")
    up = _Axis(min(0, ys.min()) if from_zero else ys.min(), ys.max(), BOTTOM, TOP, rounded=True, log=is_log)
    lines = [_line(each, color, across, up, with_band=with_bands) for color, each in shown.items()]
    places = sorted({round(float(across.place(mark))) for mark in marks if mark <= xs.max()})
    return Chart(title + ", log scale" * bool(is_log), x_name, lines, across.ticks, up.ticks, list(map(float, places)))


def _line(series: Series, color: int, across: "_Axis", up: "_Axis", *, with_band: bool) -> Line:
    x, y = across.place(series.x), up.place(series.y)
    outline = np.concatenate([x, x[::-1]]), up.place(np.concatenate([series.low, series.high[::-1]]))
    band = _points(*outline) if with_band and (series.low != series.high).any() else ""
    values = (f"{at:,.6g}: {value:.4g}" for at, value in zip(series.x, series.y, strict=True))
    dots = list(zip(x.tolist(), y.tolist(), values, strict=True)) if len(x) <= _MOST_DOTS else []
    return Line(series.label, color, _points(x, y), band, dots)


def _points(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{left:g},{top:g}" for left, top in zip(x, y, strict=True))


class _Axis:
    def __init__(
        self, low: float, high: float, start: int, end: int, *, rounded: bool, log: bool = False, whole: bool = False
    ) -> None:
        self._log, self._start, self._end = log, start, end
        if log:
            low, high = math.log10(low), math.log10(high)
        if high - low <= 1e-9 * abs(high):
            low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
        least = max((high - low) / 5, 1 if log or whole else 0)
        power = 10 ** math.floor(math.log10(least))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        self._low: float
        self._high: float
        self._low, self._high = (first * step, last * step) if rounded else (low, high)
        values = [
            count * step for count in range(first, last + 1) if count * step <= self._high * (1 + 1e-9) or rounded
        ]
        values = [10**value for value in values] if log else values
        self.ticks = [(float(self.place(value)), _short(value)) for value in values]

    def place(self, values: np.ndarray | float) -> np.ndarray:
        fraction = ((np.log10(values) if self._log else np.asarray(values)) - self._low) / (self._high - self._low)
        return np.round(self._start + fraction * (self._end - self._start), 1)


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.5g}".replace("e-0", "e-")
