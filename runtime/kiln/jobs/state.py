"""Finds runs and studies, and reads the state of each."""

import difflib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.jobs.liveness import is_alive
from kiln.observe.event_log import last_records, read_records
from kiln.observe.formatting import scores_in
from kiln.ownership import has_run_settings, is_command_run, is_study
from kiln.run_files import COMMAND, EVENTS, IDENTITY, JOB, LOG, SETTINGS, STUDY, SUMMARY
from kiln.rundir.folder import RunFolder
from kiln.system.environment.platform_disks import run_named

RUNS = Path("runs")
_DEEPEST = 4


@dataclass(frozen=True, kw_only=True)
class Job:
    path: Path
    kind: str
    """`run`, `command` or `study`."""
    state: str
    """`running`, `done`, `stopped`, `failed` or `killed`."""
    progress: int
    length: int | None
    """Steps, or trials."""
    model: str | None
    scores: dict[str, Any]
    error: str | None
    updated: float
    metric: str | None = None
    """The score that selects the best weights."""


def is_job(path: Path) -> bool:
    """Also true for a run that has not stored its settings yet."""
    marks = (LOG, JOB, COMMAND)
    return has_run_settings(path) or is_study(path) or any(os.path.lexists(path / name) for name in marks)


def all_named(names: list[Path]) -> list[Path]:
    """Each is a folder, or the name of one in runs/."""
    return list({path.resolve(): path for path in map(_named, names)}.values())


def _named(name: Path) -> Path:
    if found := next(filter(is_job, (name, RUNS / name, run_named(name))), None):
        return found
    near = difflib.get_close_matches(str(RUNS / name.name), map(str, find_jobs(RUNS)), n=1, cutoff=0.8)
    fix = f"did you mean {near[0]}?" if near else "`kiln runs list [FOLDER]` lists the runs."
    raise InputError(f"{name} is not a run folder." if os.path.lexists(name) else f"there is no run {name}.", fix)


def find_jobs(root: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    if is_job(root):
        yield root
    if (
        depth
        and not has_run_settings(root)
        and not is_study(root)
        and root.is_dir()
        and os.access(root, os.R_OK | os.X_OK)
    ):
        for entry in sorted(os.scandir(root), key=lambda entry: entry.name):
            if entry.is_dir() and not entry.name.startswith("."):
                yield from find_jobs(root / entry.name, depth - 1)


def read_job(path: Path) -> Job:
    alive = is_alive(path)  # first: a run writes its summary before it releases its lock
    folder = RunFolder(path)
    if is_command_run(path):
        return _command(folder, alive)
    return _study(folder, alive) if is_study(path) else _run(folder, alive)


def _run(folder: RunFolder, alive: bool) -> Job:
    settings, summary = folder.read(SETTINGS), folder.read(SUMMARY)
    scores = scores_in(summary)
    records = [] if scores and "steps" in summary else last_records(folder.path / EVENTS)
    if not scores and (validations := [record for record in records if record["event"] == "validation"]):
        scores = {f"val_{name}": value for name, value in validations[-1]["metrics"].items()}
    steps = [record["step"] for record in records if record["event"] in ("step", "resume")]
    return Job(
        path=folder.path,
        kind="run",
        state="running" if alive else summary.get("status", "killed" if settings else "failed"),
        progress=summary.get("steps", steps[-1] if steps else 0),
        length=folder.read(IDENTITY).get("steps"),
        model=settings.get("model") or (settings.get("task") and Path(settings["task"]).name),
        scores={name: value for name, value in scores.items() if value is not None},
        error=summary.get("error") if settings or alive else "it exited before training started; see its log",
        updated=_updated(folder.path, EVENTS, SETTINGS, LOG, JOB),
        metric=summary.get("metric"),
    )


def _command(folder: RunFolder, alive: bool) -> Job:
    summary, records = folder.summary(), list(read_records(folder.path / EVENTS, every_step=False))
    training = next((record for record in records[::-1] if record["event"] == "training"), {})
    validations = [record["metrics"] for record in records if record["event"] == "validation"]
    scores = {f"val_{name}": value for metrics in validations for name, value in metrics.items() if value is not None}
    return Job(
        path=folder.path,
        kind="command",
        state="running" if alive else summary.get("status", "killed"),
        progress=summary.get("steps", next((record["step"] for record in records[::-1] if "step" in record), 0)),
        length=training.get("steps") or None,
        model=training.get("model") or folder.read(COMMAND).get("name"),
        scores=scores,
        error=summary.get("error"),
        updated=_updated(folder.path, EVENTS, COMMAND, LOG),
    )


def _study(folder: RunFolder, alive: bool) -> Job:
    study = folder.read(STUDY)
    trials, status = study.get("trials", []), study.get("status", "running")
    return Job(
        path=folder.path,
        kind="study",
        state="running" if alive else "killed" if status == "running" else status,
        progress=sum(trial["state"] != "running" for trial in trials),
        length=max(study["wanted"], len(trials)),
        model=study.get("settings", {}).get("model"),
        scores={study["metric"]: study["best_value"]} if study.get("best_value") is not None else {},
        error=trials[-1].get("error") if trials and status == "failed" else None,
        updated=_updated(folder.path, STUDY),
    )


def _updated(folder: Path, *names: str) -> float:
    return max((path.stat().st_mtime for name in names if (path := folder / name).exists()), default=0)
