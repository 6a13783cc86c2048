"""The report's sections, for one run or a comparison, and its page."""

import os
import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from kiln.errors import size
from kiln.jobs.logs import last_lines
from kiln.migrations import current_plan
from kiln.observe.cost import CostModel
from kiln.observe.terminal import (
    baseline_warning,
    describe_event,
    format_duration,
    format_number,
    format_time,
    limit_line,
)
from kiln.report.charts import (
    BOTTOM,
    LEFT,
    NOTHING,
    RIGHT,
    TOP,
    Chart,
    RunData,
    confusion_of,
    draw,
    read_run_data,
    resource_charts,
)
from kiln.run_files import LOG, TRIALS
from kiln.rundir.provenance import rows_of
from kiln.rundir.records import record_of
from kiln.settings.resolve import given_in
from kiln.settings.value_types import Price

COLORS = 10
_MOST_HISTORY, _MOST_CLASSES, _MOST_LOG_LINES = 100, 30, 200
_PER_CLASS = {"precision", "recall", "f1", "samples"}
_FROM_ZERO = ("Learning rate", "Throughput, samples/s", "Time waiting for data, %")

_MOST_IN_DETAIL = 8


@dataclass(frozen=True)
class Billed:
    subject: RunData
    cost: dict[str, Any] | None

    @classmethod
    def of(cls, subject: RunData, cost_model: CostModel | None) -> "Billed":
        """Without a cost model, uses the price that the run was started with."""
        if cost_model is None and not subject.summary.get("cost"):
            table = Path(subject.settings.get("prices") or "")
            cost_model = CostModel.of(subject.settings.get("price"), table if table.is_file() else None)
        peak = subject.summary.get("peak_memory_bytes")
        return cls(subject, cost_model.bill(subject.records, peak) if cost_model else subject.summary.get("cost"))

    @property
    def price(self) -> Price | None:
        return Price(self.cost["amount"], self.cost["currency"]) if self.cost and "currency" in self.cost else None

    def figures(self) -> dict[str, str]:
        job, summary = self.subject.job, self.subject.summary
        speed, peak = summary.get("samples_per_second"), summary.get("peak_memory_bytes")
        steps = f"{job.progress:,}" + (f" of {job.length:,}" if job.length not in (None, job.progress) else "")
        found = {
            name.replace("_", " "): _score(name, value)
            for name, value in sorted(job.scores.items(), key=_validation_first)
        } | {
            "steps": steps if job.progress or job.length else None,
            "samples/s": speed and (f"{speed:,.0f}" if speed >= 100 else format_number(float(speed))),
            "tokens/s": (tokens := summary.get("tokens_per_second")) and f"{tokens:,.0f}",
            "time": format_duration(sum(span.seconds for span in self.subject.spans)),
            "peak memory": peak and size(peak),
            "cost": self.price and str(self.price),
        }
        return {name: text for name, text in found.items() if text}


def about_one(run: Billed) -> dict[str, Any]:
    subject, command = run.subject, record_of(run.subject.job.path).command()
    resumes = [record["step"] for record in subject.of("resume")]
    history = subject.of("start", "training", "resume", "signal", "fault", "warning", "note", "skipped", "end")
    shown = history if len(history) <= _MOST_HISTORY else history[: _MOST_HISTORY // 2] + history[-_MOST_HISTORY // 2 :]
    plan: dict[str, Any] = subject.summary.get("plan") or next(
        (record["plan"] for record in subject.of("plan")[::-1]), {}
    )
    remarks = run.cost["text"].splitlines() if run.cost else []
    if limit := subject.summary.get("limit"):
        remarks.append(limit_line(limit))
    environment = next((record.get("environment") for record in subject.of("start")[::-1]), None) or {}
    return {
        "environment": rows_of(environment) if environment else {},
        "diff": (environment.get("git") or {}).get("diff"),
        "name": subject.name,
        "job": subject.job,
        "start": next(iter(subject.of("start")[::-1]), None),
        "training": next(iter(subject.of("training")[::-1]), None),
        "command": shlex.join(command) if command else None,
        "log": last_lines(subject.job.path / LOG, _MOST_LOG_LINES) if command else None,
        "figures": run.figures(),
        "remarks": remarks,
        "baseline": None
        if command
        else baseline_warning({name.removeprefix("val_"): value for name, value in subject.summary.items()}),
        "per_class": _weakest_classes(subject.summary.get("val_per_class")),
        "answers": subject.summary.get("answers"),
        "data": next((record["rows"] for record in subject.of("data")[::-1]), {}),
        "curves": _curves([subject], marks=resumes),
        "has_resumed": bool(resumes),
        "resources": resource_charts(subject),
        "history": [(format_time(record["time"]), record["event"], describe_event(record)) for record in shown],
        "left_out": len(history) - len(shown),
        "plan": [
            (name.replace("_", "-"), _setting(choice["value"]), choice["reason"])
            for name, choice in current_plan(plan).items()
            if choice["applies"]
        ],
        "settings": [(name.replace("_", "-"), _setting(value)) for name, value in given_in(subject.settings).items()],
        "confusion": confusion_of(subject.mistakes),
    }


def side_by_side(runs: list[Billed], states: list[str], searched: list[str]) -> dict[str, Any]:
    """The comparison table, whose columns are the settings that differ and the results."""
    settings = [run.subject.settings for run in runs if run.subject.settings]
    differing = searched or [
        name
        for name in dict.fromkeys(name for each in settings for name in given_in(each))
        if name != "out" and len({str(each.get(name)) for each in settings}) > 1
    ]
    figures = [run.figures() for run in runs]
    columns = sorted(dict.fromkeys(name for each in figures for name in each), key=lambda name: name[:4] != "val ")
    prices = [run.price for run in runs if run.price]
    return {
        "columns": [*(name.replace("_", "-") for name in differing), *columns],
        "rows": [
            (
                run.subject.name,
                state,
                [
                    *(_setting(run.subject.settings.get(name)) for name in differing),
                    *(own.get(name, "–") for name in columns),
                ],
            )
            for run, state, own in zip(runs, states, figures, strict=True)
        ],
        "curves": _curves([run.subject for run in runs[:COLORS]], marks=[]),
        "total": Price(sum(price.amount for price in prices), prices[0].currency)
        if len({price.currency for price in prices}) == 1
        else None,
    }


def _curves(subjects: list[RunData], marks: list[float]) -> list[Chart]:
    titles = sorted(
        dict.fromkeys(title for each in subjects for title in each.curves), key=lambda title: title in _FROM_ZERO
    )
    charts = (
        draw(title, [each.curves.get(title, NOTHING) for each in subjects], from_zero=title in _FROM_ZERO, marks=marks)
        for title in titles
    )
    return [chart for chart in charts if chart]


def _validation_first(score: tuple[str, object]) -> tuple[bool, str]:
    return score[0].startswith("test_"), score[0]


def _weakest_classes(per_class: object) -> list[tuple[str, dict[str, float]]]:
    rows = per_class.items() if isinstance(per_class, dict) else ()
    scored = [(name, row) for name, row in rows if isinstance(row, dict) and row.keys() >= _PER_CLASS]
    return sorted(scored, key=lambda each: each[1]["f1"])[:_MOST_CLASSES]


def _score(name: str, value: float) -> str:
    return f"{value:.2%}" if name in ("val_accuracy", "test_accuracy") and 0 <= value <= 1 else format_number(value)


def _setting(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else format_number(value)


def report_on(paths: list[Path], cost_model: CostModel | None) -> tuple[str, list[Billed]]:
    """The page, and the runs on it. A study stands for its trials, the best first."""
    runs, states, detailed = [], [], []
    study: dict[str, Any] = {}
    for path, name in zip(paths, _names_of(paths), strict=True):
        if study := record_of(path).details().get("study") or {}:
            trials = _ranked(study)
            for trial in trials:
                label = (f"{name} " if len(paths) > 1 else "") + f"trial {trial['number']}"
                subject = read_run_data(path / TRIALS / str(trial["number"]), label)
                runs.append(Billed.of(replace(subject, settings=trial["params"] | subject.settings), cost_model))
                states.append(runs[-1].subject.job.state if trial["state"] == "running" else trial["state"])
            detailed += runs[-len(trials) :][:1] if trials else []
        else:
            runs.append(Billed.of(read_run_data(path, name), cost_model))
            states.append(runs[-1].subject.job.state)
            detailed.append(runs[-1])
    study = study if len(paths) == 1 else {}
    # Escaping is on for every value, and the page's own policy forbids scripts and the network besides.
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = pages.get_template("page.html").render(
        title=", ".join(_names_of(paths)) if len(paths) <= 3 else f"{len(paths)} runs",
        study=study,
        comparison=side_by_side(runs, states, list(study.get("space", ()))) if len(runs) > 1 or study else None,
        runs=list(map(about_one, detailed[:_MOST_IN_DETAIL])),
        written=format_time(time.time()),
        box={"LEFT": LEFT, "RIGHT": RIGHT, "TOP": TOP, "BOTTOM": BOTTOM},
        colors=COLORS,
    )
    return page, runs


def _ranked(study: dict[str, Any]) -> list[dict[str, Any]]:
    sign = 1 if study["direction"] == "min" else -1

    def rank(trial: dict[str, Any]) -> tuple[bool, bool, bool, float]:
        value = trial["value"]
        return trial["number"] != study["best_trial"], trial["state"] != "done", value is None, sign * (value or 0)

    return sorted(study["trials"], key=rank)


def _names_of(paths: list[Path]) -> list[str]:
    """The shortest names that tell the runs apart."""
    whole = [path.resolve() for path in paths]
    if len({path.name for path in whole}) == len(whole):
        return [path.name for path in whole]
    common = os.path.commonpath([path.parent for path in whole])
    return [str(path.relative_to(common)) for path in whole]
