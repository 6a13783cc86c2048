"""Loads what the report needs from a run folder."""

from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from kiln.observe.event_log import Record, Span, read_records, spans_of
from kiln.report.series import Series, condensed, rate
from kiln.run_files import EVENTS, MISTAKES
from kiln.rundir.records import Job, record_of

_STEP_FIELDS = ("step", "loss", "lr", "samples", "data_wait_seconds", "time")
_STEPS_AT_ONCE = 500
_MOST_METRICS = 40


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
            after_a_pause += [steps] * (event in ("start", "training", "validation"))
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
