"""Charts of a run's resource usage over its running time."""

from collections.abc import Callable

import numpy as np

from kiln.observe.event_log import Record
from kiln.report.chart import Chart, draw
from kiln.report.run_data import RunData
from kiln.report.series import Series, condensed

_GB, _MB = 2**30, 2**20
_GPU_CHARTS = {
    "GPU utilization, %": ("utilization", 0.01),
    "GPU memory, GB": ("used_bytes", _GB),
    "GPU temperature, °C": ("temperature_celsius", 1),
    "GPU power, W": ("power_watts", 1),
}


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
