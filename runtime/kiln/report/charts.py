"""What the report reads from a run folder, and its charts."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kiln.observe.events import Record, Span, read_records, spans_of
from kiln.run_files import EVENTS, MISTAKES
from kiln.rundir.records import Job, record_of

MOST_POINTS = 300

LEFT, RIGHT, TOP, BOTTOM = 46, 348, 8, 168
_MOST_DOTS = 40
_LOG_FROM_RATIO = 50

_STEP_FIELDS = ("step", "loss", "lr", "samples", "data_wait_seconds", "time")
_STEPS_AT_ONCE = 500
_MOST_METRICS = 40

_GB, _MB = 2**30, 2**20
_GPU_CHARTS = {
    "GPU utilization, %": ("utilization", 0.01),
    "GPU memory, GB": ("used_bytes", _GB),
    "GPU temperature, °C": ("temperature_celsius", 1),
    "GPU power, W": ("power_watts", 1),
}

_MOST_CLASSES = 16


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
    title += ", log scale" if is_log else ""
    return Chart(title, x_name, lines, across.ticks, up.ticks, list(map(float, places)))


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


@dataclass(frozen=True, kw_only=True)
class RunData:
    name: str
    job: Job
    settings: dict[str, Any]
    summary: dict[str, Any]
    mistakes: dict[str, Any]
    records: list[Record]
    """Without most of the steps."""
    spans: list[Span]
    curves: dict[str, Series]

    def of(self, *names: str) -> list[Record]:
        return [record for record in self.records if record["event"] in names]


def read_run_data(path: Path, name: str) -> RunData:
    job = (stored := record_of(path)).job()
    blocks = [np.empty((0, len(_STEP_FIELDS)))]
    records: list[Record] = []
    after_a_pause = [0]
    steps = 0
    for event, row in groupby(read_records(path / EVENTS), itemgetter("event")):
        if event == "step":
            while some := list(islice(row, _STEPS_AT_ONCE)):
                blocks.append(np.array(list(map(itemgetter(*_STEP_FIELDS), some)), float))
                records.append(some[-1])
                steps += len(some)
        else:
            records += row
            if event in ("start", "training", "validation"):
                after_a_pause.append(steps)
    return RunData(
        name=name,
        job=job,
        settings=stored.settings(),
        summary=stored.summary(),
        mistakes={} if stored.command() else stored.folder.read(MISTAKES),
        records=records,
        spans=spans_of(records),
        curves=_curves(name, np.concatenate(blocks), after_a_pause, records),
    )


def _curves(name: str, rows: np.ndarray, after_a_pause: list[int], records: list[Record]) -> dict[str, Series]:
    step, loss, lr, samples, waited, time = rows.T
    seconds = np.diff(time, prepend=np.nan)
    seconds[[place for place in after_a_pause if place < len(seconds)]] = np.nan
    curves = {
        "Training loss": condensed(name, step, loss),
        **_metric_curves(name, "Validation", [record for record in records if record["event"] == "validation"]),
        **_metric_curves(name, "Training", [record for record in records if record["event"] == "metrics"]),
        "Learning rate": condensed(name, step, lr),
        "Throughput, samples/s": rate(name, step, samples, seconds),
    }
    if any(record["event"] == "training" for record in records):  # a callback cannot see the data loader
        return curves
    return curves | {"Time waiting for data, %": rate(name, step, 100 * np.minimum(waited, seconds), seconds)}


def _metric_curves(name: str, kind: str, records: list[Record]) -> dict[str, Series]:
    curves = {}
    for metric in dict.fromkeys(metric for record in records[::-1] for metric in record["metrics"]):
        having = [record for record in records if metric in record["metrics"]]
        values = [each["metrics"][metric] for each in having]
        curves[f"{kind} {metric}"] = condensed(name, [each["step"] for each in having], values)
    return dict(islice(curves.items(), _MOST_METRICS))


def resource_charts(subject: RunData) -> list[Chart]:
    readings, seconds, starts = _on_one_clock(subject)
    if not readings:
        return []
    x_name, unit = next(
        (pair for pair in (("hours", 3600), ("minutes", 60)) if seconds[-1] > 3 * pair[1]), ("seconds", 1)
    )

    def gauge(label: str, read: Callable[[Record], float | None], scale: float) -> Series:
        return condensed(label, seconds / unit, np.array([read(each) for each in readings], float) / scale)

    def counter(label: str, key: str, scale: float) -> Series:
        rates = np.diff([each[key] for each in readings]) / np.maximum(np.diff(seconds), 1e-3) / scale
        return condensed(label, seconds[1:] / unit, np.where(np.diff(starts), np.nan, rates))

    def of_gpu(index: int, key: str, scale: float) -> Series:
        def read(record: Record) -> float | None:
            return next((gpu[key] for gpu in record["cards"] if gpu["index"] == index), None)

        return gauge(f"GPU {index}", read, scale)

    def of_run(label: str, key: str) -> Series:
        return gauge(label, lambda record: record.get(key), _GB)

    indexes, last = sorted({gpu["index"] for each in readings for gpu in each["cards"]}), readings[-1]
    charts = {title: [of_gpu(index, *how) for index in indexes] for title, how in _GPU_CHARTS.items()} | {
        "CUDA allocator, GB": [of_run("peak allocated", "allocated_bytes"), of_run("reserved", "reserved_bytes")],
        f"CPUs in use, of {last['cpus']:g}": [counter("CPUs", "cpu_seconds", 1)],
        f"Memory, GB of {last['memory_limit_bytes'] / _GB:.1f}": [
            of_run("total", "memory_bytes"),
            of_run("shared", "shm_bytes"),
        ],
        "Network, MB/s": [counter("received", "received_bytes", _MB), counter("sent", "sent_bytes", _MB)],
    }
    return [chart for title, series in charts.items() if (chart := draw(title, series, x_name=x_name, from_zero=True))]


def _on_one_clock(subject: RunData) -> tuple[list[Record], np.ndarray, np.ndarray]:
    """The readings, the total running time at each, and the attempt that each belongs to."""
    readings, seconds, starts = [], [], []
    spans, start, before = subject.spans, -1, 0.0
    for record in subject.of("start", "resources"):
        if record["event"] == "start":
            before += spans[start].seconds if start >= 0 else 0
            start += 1
        elif start >= 0:
            readings.append(record)
            seconds.append(before + record["time"] - spans[start].began)
            starts.append(start)
    return readings, np.array(seconds), np.array(starts)


@dataclass(frozen=True)
class Row:
    name: str
    cells: list[tuple[int, float]]
    """Each cell's count, and its fraction of the row."""
    recall: float | None


@dataclass(frozen=True)
class Confusion:
    step: int
    samples: int
    wrong: int
    classes: int
    columns: list[str]
    rows: list[Row]
    worst: list[dict[str, Any]]


def confusion_of(mistakes: dict[str, Any]) -> Confusion | None:
    """With many classes, only the most confused are shown, and the others share one column."""
    counts = {(true, predicted): count for true, predicted, count in mistakes.get("confusion", ())}
    if not counts:
        return None
    names: list[object] = mistakes["classes"]

    def name(label: int) -> str:
        return str(names[label] if label < len(names) else label)

    totals: Counter[int] = Counter()
    errors: Counter[int] = Counter()
    for (true, predicted), count in counts.items():
        totals[true] += count
        errors.update(dict.fromkeys((true, predicted), 0 if true == predicted else count))
    shown = sorted(label for label, _ in errors.most_common(_MOST_CLASSES))
    has_others = len(errors) > len(shown)
    rows = []
    for true in shown:
        cells = [counts.get((true, predicted), 0) for predicted in shown]
        if has_others:
            cells.append(totals[true] - sum(cells))
        recall = counts.get((true, true), 0) / totals[true] if totals[true] else None
        rows.append(Row(name(true), [(count, count / max(1, totals[true])) for count in cells], recall))
    return Confusion(
        step=mistakes["step"],
        samples=totals.total(),
        wrong=errors.total() // 2,
        classes=len(errors),
        columns=[*map(name, shown), *(["others"] if has_others else [])],
        rows=rows,
        worst=[each | {key: name(each[key]) for key in ("label", "predicted")} for each in mistakes["worst"]],
    )
