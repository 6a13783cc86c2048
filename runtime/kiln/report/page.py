"""Reads the runs, and fills the page."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from kiln.observe.cost.cost_model import CostModel
from kiln.observe.formatting import format_time
from kiln.report import chart
from kiln.report.run_data import read_run_data
from kiln.report.sections import COLORS, Billed, about_one, side_by_side
from kiln.run_files import TRIALS
from kiln.rundir.records import record_of

_MOST_IN_DETAIL = 8


def report_on(paths: list[Path], cost_model: CostModel | None) -> tuple[str, list[Billed]]:
    """The page, and the runs on it. A study stands for its trials, the best first."""
    runs, states, detailed = [], [], []
    study: dict[str, Any] = {}
    for path, name in zip(paths, _names_of(paths), strict=True):
        if study := record_of(path).details().get("study") or {}:
            trials = _ranked(study)
            for trial in trials:
                label = f"{name} " * (len(paths) > 1) + f"trial {trial['number']}"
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
        box=chart,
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
