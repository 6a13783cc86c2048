"""`kiln tune` and `kiln bench`, which compare several runs of train's settings."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from kiln.cli.options import ConfigFile, Detach, given, with_setting_flags
from kiln.cli.train import checked_machine
from kiln.console import printable
from kiln.data.indexing import begin_indexing
from kiln.data.sources import data_of
from kiln.errors import InputError, size
from kiln.jobs.child import OwnChild
from kiln.jobs.logs import detach_into
from kiln.jobs.supervisor import supervise
from kiln.launch.platforms import read_cluster
from kiln.launch.rank import STARTED_AT, is_launched, report_document, started_at
from kiln.observe.events import to_json_text
from kiln.observe.terminal import format_number
from kiln.run_files import STUDY, STUDY_STORE, TRIALS
from kiln.rundir.folder import RunFolder, output_dir_of
from kiln.rundir.records import StudyRecord
from kiln.settings import Settings, resolve_settings
from kiln.settings.declaration import DECLARATIONS, without_secrets
from kiln.settings.resolve import applicable_to, as_flags, as_variables, given_in, values_given
from kiln.settings.specs import CHAT
from kiln.signals import shell_status
from kiln.trainer.session import make_stop_signal, with_data_defaults
from kiln.tune.spec import Range, Space, StudyFile, default_space, read_space, slots_for

_OF_ONE_RUN = ("dry_run", "dry_steps", "allow_changes")
_OF_THE_STUDY = ("out", "fresh", "sync", "sync_timeout")
_RESULT = ("best_value", "best_params", "best_trial", "metric", "command")

_STEPS = 30
_STOCK = {"precision": "fp32", "allocator": "default"} | dict.fromkeys(
    ("cudnn_autotune", "channels_last", "fused_optimizer", "compile", "pin_memory", "keep_memory"), "off"
)
_STOCK |= dict.fromkeys(
    ("cuda_graphs", "data_on_device", "pixel_cache", "downscale", "group_by_length", "first_token_only"), "off"
)


@with_setting_flags([name for name in DECLARATIONS if name not in _OF_ONE_RUN])
def tune(
    trials: Annotated[
        int, typer.Option(min=1, metavar="N", help="Total number of trials, including pruned and failed ones.")
    ] = 20,
    space: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUES",
            help="Search space: a range (lr=1e-5..1e-2), choices (batch-size=16,32), or a TOML, YAML or JSON file. "
            "Repeatable. Default: learning rate, weight decay, warmup and batch size.",
        ),
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, max=64, metavar="N", help="Number of concurrent trials. Default: one per GPU.")
    ] = None,
    prune: Annotated[
        bool, typer.Option(help="Stop a trial early if it scores below the median of earlier trials.")
    ] = True,
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", envvar="KILN_JSON", help="Print the result as JSON.")] = False,
    detach: Detach = False,
    **flags: str | bool | None,
) -> None:
    """Search for the best hyperparameters, with Optuna.

    \b
    Examples:
      kiln tune --data pets --epochs 5                       the default search space
      kiln tune --data reviews.csv --space lr=1e-5..1e-4     the learning rate alone
      kiln tune --data pets --space space.toml --trials 50   a search space from a file

    Takes the same settings as train; those that you give are fixed. Run the same command again to resume the study.
    """
    settings = resolve_settings(given(flags), os.environ, config)
    _require_one_machine_and_optuna()
    fixed = {name for name, value in values_given(given(flags), os.environ, config).items() if value is not None}
    searched = _space(settings, space, fixed, flags=given(flags))
    folder = RunFolder(settings.out or Path(f"{output_dir_of(settings)}-tune"))
    kept = given_in(without_secrets(settings)).items()
    synced = {name: value for name, value in kept if name in ("sync", "sync_timeout")}
    options = [f"--parallel={parallel}"] if parallel else []
    if not prune:
        options.append("--no-prune")
    study_file = StudyFile(
        folder=folder,
        settings={name: value for name, value in kept if name not in (*_OF_ONE_RUN, *_OF_THE_STUDY, *searched)},
        space=searched,
        wanted=trials,
        options=options + as_flags(synced),
    )
    os.environ[STARTED_AT] = str(started_at())
    child = _Tuning(settings, study_file, parallel=parallel, prune=prune, as_json=as_json and not detach)
    background = partial(detach_into, folder.path, marker_file=STUDY, as_json=as_json) if detach else None
    supervise(child, detach=background, is_logged=True)


class _Tuning(OwnChild):
    def __init__(
        self, settings: Settings, study_file: StudyFile, *, parallel: int | None, prune: bool, as_json: bool
    ) -> None:
        super().__init__(settings, StudyRecord(study_file.folder.path))
        self._study_file, self._folder = study_file, study_file.folder
        self._parallel, self._prune, self._as_json = parallel, prune, as_json

    def prepare(self) -> None:
        machine = checked_machine(with_data_defaults(replace(self.settings, out=self._folder.path)))
        self._slots = slots_for(machine, self.settings, self._parallel)

    def work(self) -> None:
        from kiln.tune.search import Search, Study

        folder, study_file = self._folder, self._study_file
        with make_stop_signal(self.settings).listening() as stop, folder.claimed():
            if moved := study_file.open(fresh=(fresh := folder.is_fresh(self.settings))):
                self._say(moved)
            if fresh or moved:
                folder.mark_fresh()
            if not folder.read(STUDY):
                study_file.write("running")  # first, so that the database never exists without it
            study = Study(folder.path / STUDY_STORE, study_file.space, seed=self.settings.seed, prune=self._prune)
            counts = f"{study_file.wanted} trials, {study.count_ended()} finished, {len(self._slots)} at a time"
            self._say(f"{counts}, in {folder.path}")
            self._say("\n".join(f"  {name} = {values}" for name, values in study_file.space.items()))
            Search(study, study_file, self._slots, self._say).run(stop)
        result, words = self.result()
        self._say(words)
        if self._as_json:
            report_document(to_json_text(result, indent=2) + "\n")

    def result(self) -> tuple[dict[str, Any], str]:
        study, out = self._folder.read(STUDY), self._folder.path
        ended = sum(trial["state"] != "running" for trial in study["trials"])
        best = f"best: trial {study['best_trial']}, with {study['metric']} {format_number(study['best_value'])}"
        words = f"{best}; its model is in {out / TRIALS / str(study['best_trial'])}\nto train it:\n{study['command']}"
        return {"trials": ended} | {key: study[key] for key in _RESULT} | {"out": out}, words

    def _say(self, text: str) -> None:
        print(printable(text), file=sys.stderr if self._as_json else sys.stdout, flush=True)


def _require_one_machine_and_optuna() -> None:
    if is_launched() or read_cluster(os.environ).nodes > 1:
        raise InputError(
            "kiln tune runs as one process on one node.", "start one task, with all the GPUs of that node."
        )
    if not find_spec("optuna"):
        raise InputError("kiln tune needs optuna, which is not installed.", "pip install optuna")


def _space(settings: Settings, items: list[str] | None, fixed: set[str], *, flags: dict[str, str]) -> Space:
    kind = "own" if settings.task else data_of(settings).kind if settings.data else "images"
    if kind == "text":
        settings = replace(settings, objective=begin_indexing(data_of(settings), settings).objective)
        settings = applicable_to(kind, settings) if settings.objective in CHAT else settings
    if not items:
        return default_space(settings, is_text=kind == "text", fixed=fixed)
    space = read_space(items, fixed=flags)  # like any flag, it overrides the config file
    for name, values in space.items():
        for value in (values.low, values.high) if isinstance(values, Range) else values.values:
            applicable_to(kind, replace(settings, **{name: value}))
    return space


@with_setting_flags()
def bench(
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    **flags: str | bool | None,
) -> None:
    """Compare training speed on this machine with the optimizations off and on.

    \b
    Examples:
      kiln bench --data pets --model resnet50          samples per second, peak memory and estimated time
      kiln bench --data reviews.csv --dry-steps 100    time more steps

    Takes the same settings as train, and leaves no run folder.
    """
    settings = resolve_settings(given(flags), os.environ, config)
    steps = {} if settings.dry_steps else {"dry_steps": str(_STEPS)}
    asked = given(flags | {"config": str(config) if config else None}) | steps | {"dry_run": "on", "json": "on"}
    # Stock PyTorch uses TF32 for convolutions but not for matmuls; --tf32 sets both.
    is_text = settings.data and data_of(settings).kind == "text"
    stock, tuned = _dry_run("stock", asked | _STOCK | ({"tf32": "off"} if is_text else {})), _dry_run("tuned", asked)
    speed_up = round(tuned["samples_per_second"] / stock["samples_per_second"], 2)
    if as_json:
        print(json.dumps({"stock": stock, "tuned": tuned, "speed_up": speed_up}, indent=2))
        return
    print(f"{'':<6}{'samples/s':>12}{'peak memory':>14}{'whole run':>12}  limit")
    for name, run in (("stock", stock), ("tuned", tuned)):
        memory, whole = size(run["peak_memory_bytes"]), str(timedelta(seconds=round(run["estimated_seconds"])))
        print(f"{name:<6}{run['samples_per_second']:>12,.1f}{memory:>14}{whole:>12}  {run['limit']['by']}")
    print(f"tuned is {speed_up}× stock; to go faster, {tuned['limit']['advice']}")


def _dry_run(name: str, flags: dict[str, str]) -> dict[str, Any]:
    print(f"{name}:", file=sys.stderr, flush=True)
    # One process for each run: allocator settings and peak memory cannot be reset within a process.
    with tempfile.TemporaryDirectory(prefix="kiln-bench-") as out:
        environ = as_variables(flags | {"out": out}, os.environ)
        with subprocess.Popen([sys.executable, "-m", "kiln", "train"], env=environ, stdout=subprocess.PIPE) as child:
            output = child.communicate()[0]
    if child.returncode:
        raise typer.Exit(shell_status(child.returncode))
    summary = json.loads(output)
    return {
        key: summary[key] for key in ("samples_per_second", "peak_memory_bytes", "estimated_seconds", "limit", "plan")
    }
