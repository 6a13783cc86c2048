"""`kiln runs` manages runs and studies, and `kiln report` writes one HTML file about them."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.cells import cell_len

from kiln.cli.options import Command, Group, given, with_setting_flags
from kiln.console import on_one_line, phase, printable
from kiln.errors import InputError, KilnError, size
from kiln.jobs.logs import show_logs
from kiln.observe.events import read_records, spans_of, to_json_text
from kiln.observe.terminal import describe_event, format_duration, format_number, format_time
from kiln.run_files import EVENTS, REPORT, UNFINISHED, is_own_report
from kiln.rundir.folder import RunFolder, is_alive
from kiln.rundir.manage import RUNS, all_named, bytes_of, delete_job, find_jobs, jobs_within, rerun_of, stop_jobs
from kiln.rundir.records import KINDS, Job, record_of
from kiln.settings import resolve_settings
from kiln.settings.resolve import given_in
from kiln.settings.value_types import ADDRESS, Address
from kiln.signals import STOP_SIGNALS, StopSignal, handling, shell_status
from kiln.storage import Bucket
from kiln.system.environment import runs_folder

app = typer.Typer(
    cls=Group, help="List, inspect, stop, rerun, download and delete runs and studies.", no_args_is_help=True
)

Runs = Annotated[list[Path], typer.Argument(metavar="RUN…", help="Run folders, or names in runs/.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_MOST_HISTORY = 20


def in_columns(rows: Sequence[Sequence[str]]) -> str:
    cells = [[on_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ((cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def pull(
    address: Annotated[str, typer.Argument(metavar="s3://…", help="The URL that the run was given as --sync.")],
    out: Annotated[
        Path | None,
        typer.Argument(metavar="[FOLDER]", help="Where to put the run. Default: runs/ and the last part of the URL."),
    ] = None,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Download the checkpoints even if the run is finished.")
    ] = False,
    generation: Annotated[int | None, typer.Option(min=1, metavar="N", help="Download an earlier generation.")] = None,
) -> None:
    """Download a run's latest state from object storage. The bucket is not modified."""
    from kiln.sync.restore import pull_save

    try:
        place = Address.parse(address.strip())
    except ValueError:
        raise InputError("that is not a valid bucket URL.", f"give {ADDRESS.expected}.") from None
    folder = out or runs_folder(place.name + (f"-{generation}" if generation else ""))
    with StopSignal().listening():
        record, manifest = pull_save(folder, Bucket(place), generation=generation, with_checkpoints=checkpoints)
    job = record.job()
    amount = f"{len(manifest.files):,} files" if manifest.step is None else f"{job.progress:,} steps"
    print(printable(f"{folder}: {'unfinished' if job.state == 'killed' else job.state}, {amount}"))
    if manifest.unfinished:
        print(printable(f"the files in {folder / UNFINISHED} may be half-written, or are an earlier start's"))


app.command(cls=Command)(pull)


@app.command("list", cls=Command)
def list_runs(
    folders: Annotated[
        list[Path] | None, typer.Argument(metavar="[FOLDER…]", help="Folders to search. Default: runs/.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List runs and studies with their state, progress and score, the newest last."""
    if missing := [folder for folder in folders or () if not folder.is_dir()]:
        raise InputError(f"there is no folder {missing[0]}.", "give the folder that holds the runs.")
    folders = folders or list(dict.fromkeys([RUNS, runs_folder()]))
    paths = dict.fromkeys(path for folder in folders for path in find_jobs(folder))
    jobs = sorted((record_of(path).job() for path in paths), key=lambda job: job.updated)
    if as_json:
        print(to_json_text(list(map(asdict, jobs)), indent=2))
    elif jobs:
        print(in_columns([["run", "state", "progress", "model", "score", "updated"], *map(_row, jobs)]))
    else:
        print(f"there are no runs in {', '.join(map(str, folders))}")


@app.command(cls=Command)
def show(runs: Runs, as_json: AsJson = False) -> None:
    """Show a run's state, metrics, settings and history of failures and resumes."""
    jobs = [record_of(path).job() for path in all_named(runs)]
    if as_json:
        documents = [asdict(job) | record_of(job.path).details() for job in jobs]
        print(to_json_text(documents[0] if len(runs) == 1 else documents, indent=2))
    else:
        print("\n\n".join(in_columns(_facts(job)) for job in jobs))


@app.command(cls=Command)
def logs(
    runs: Runs,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    lines: Annotated[
        int | None, typer.Option("--lines", "-n", min=0, max=10**9, metavar="N", help="Print only the last N lines.")
    ] = None,
) -> None:
    """Print a run's log."""
    with suppress(KeyboardInterrupt):
        show_logs(all_named(runs), lambda line: print(printable(line), flush=True), last=lines, follow=follow)


@app.command(cls=Command)
def stop(
    runs: Runs,
    wait: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for the runs to exit.")] = 120,
) -> None:
    """Stop runs after they save a checkpoint. Resume with the same train command, or with `kiln runs rerun`."""
    paths = all_named(runs)
    idle = [path for path in paths if not is_alive(path)]
    running = stop_jobs(paths, seconds=wait)
    for job in (record_of(path).job() for path in paths if path not in running):
        print(printable(f"{job.path}: {'not running; its state is ' if job.path in idle else ''}{_state(job)}"))
    if running and wait:
        fix = "it exits after the current step and a checkpoint. If it hangs, use `kiln gpus --kill PID`."
        raise KilnError(
            f"{', '.join(map(str, running))} was asked to stop, but is still running after {wait:g} s.", fix
        )


@app.command(cls=Command)
def rerun(
    runs: Runs,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start over in a new folder, even if the run is unfinished.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Start all the runs at once, in the background.")] = False,
) -> None:
    """Resume unfinished runs, and repeat finished ones in a new folder, one after another."""
    reruns = [rerun_of(path, fresh=fresh, detach=detach) for path in all_named(runs)]
    signals: list[int] = []
    status = 0
    for each in reruns:
        print(printable(f"running in {each.out}"), flush=True)
        with subprocess.Popen(each.command, cwd=each.cwd) as child:

            def pass_on(number: int, frame: object, child: "subprocess.Popen[bytes]" = child) -> None:
                signals.append(number)
                child.send_signal(number)

            with handling(STOP_SIGNALS, pass_on):
                child.wait()
        status = shell_status(child.returncode) or status
        if signals:
            break
    raise typer.Exit(status)


@app.command(cls=Command)
def delete(
    runs: Runs, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False
) -> None:
    """Delete runs, with their models and checkpoints. Other files in their folders are kept."""
    paths = all_named(runs)
    _require_idle(paths)
    if not yes:
        print(in_columns([[str(path), record_of(path).job().state, size(bytes_of(path))] for path in paths]))
        print(f"delete {'this run' if len(paths) == 1 else f'these {len(paths)} runs'}? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise KilnError("nothing was deleted.", "answer y, or add --yes.")
        _require_idle(paths)
    for path in filter(Path.exists, paths):
        try:
            left = delete_job(path)
        except OSError as error:
            raise KilnError(
                f"cannot delete {error.filename}: {error.strerror}.", "run this as the user who owns the run."
            ) from None
        print(printable(f"deleted {path}" + (f"; kept these other files: {', '.join(left[:10])}" if left else "")))


def _require_idle(paths: list[Path]) -> None:
    if running := next((job for path in paths for job in jobs_within(path) if is_alive(job)), None):
        raise InputError(f"{running} is running, so nothing was deleted.", f"stop it first: kiln runs stop {running}")


def _row(job: Job) -> list[str]:
    name = next((name for name in (job.metric, "val_accuracy", *job.scores) if name in job.scores), None)
    score = f"{name} {format_number(job.scores[name])}" if name else "–"
    return [str(job.path), job.state, _progress(job), job.model or "–", score, format_time(job.updated)]


def _state(job: Job) -> str:
    return f"{job.state}, {_progress(job)}".removesuffix(", –")


def _progress(job: Job) -> str:
    if not (job.progress or job.length):
        return "–"
    length = f"/{job.length:,}" if job.length else ""
    return f"{job.progress:,}{length} {KINDS[job.kind].unit}"


def _facts(job: Job) -> list[list[str]]:
    record = record_of(job.path)
    facts = [
        ["study" if job.kind == "study" else "run", str(job.path)],
        ["state", _state(job)],
        ["updated", format_time(job.updated)],
    ]
    facts += [["command", shlex.join(command)]] if (command := record.command()) else []
    facts += [["error", job.error]] if job.error else []
    facts += [[name, format_number(value)] for name, value in job.scores.items()]
    if study := record.details().get("study"):
        for trial in study["trials"]:
            params = "  ".join(f"{name} {format_number(value)}" for name, value in trial["params"].items())
            words = f"{trial['state']:<8}  {format_number(trial['value']):<8}  {params}  {trial.get('error', '')}"
            facts.append([f"trial {trial['number']}", words])
        return facts + ([["best", study["command"]]] if study.get("command") else [])
    records = list(read_records(job.path / EVENTS, every_step=False))
    facts += [["time", format_duration(sum(span.seconds for span in spans_of(records)))]]
    facts += (
        [["cost", cost["text"].removeprefix("cost: ").replace("\n", "; ")]]
        if (cost := record.summary().get("cost"))
        else []
    )
    facts += [[name.replace("_", "-"), str(value)] for name, value in given_in(record.settings()).items()]
    history = [event for event in records if event["event"] in ("fault", "signal", "resume", "warning")]
    return facts + [[format_time(event["time"]), describe_event(event) or ""] for event in history[-_MOST_HISTORY:]]


@with_setting_flags(["price", "prices"])
def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN…", help="Runs or studies: folders, or names in runs/.", show_default=False),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="HTML file to write. Default: report.html in the first run."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report's path and the costs as JSON.")] = False,
    **flags: str | bool | None,
) -> None:
    """Write an HTML report of a run's curves, resource usage, errors and cost, or compare several runs."""
    from kiln.observe.cost import CostModel  # it imports NumPy, which `kiln runs` does without
    from kiln.report.page import report_on

    paths = all_named(runs)
    target = out / REPORT if out and out.is_dir() else out or paths[0] / REPORT
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {target} is neither a folder nor an HTML file.", "use a name that ends in .html.")
    if target.exists() and target.stat().st_size and not is_own_report(target):
        raise InputError(f"{target} exists, and is not a torchkiln report.", "set --out to another file.")
    prices = {name: text for name, text in os.environ.items() if name.startswith("KILN_PRICE")}
    settings = resolve_settings(given(flags), prices)
    with phase("reading the runs"):
        page, billed = report_on(paths, CostModel.of(settings.price, settings.prices))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        RunFolder(target.parent).write(target.name, page.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.", "set --out to another file.") from None
    if as_json:
        listed = [{"run": run.subject.job.path, "cost": run.cost} for run in billed]
        print(to_json_text({"report": target, "runs": listed}, indent=2))
        return
    if len(billed) == 1 and billed[0].cost:
        print(printable(billed[0].cost["text"]))
    print(printable(f"wrote the report to {target}"))
