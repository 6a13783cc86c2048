"""`kiln tune`: hyperparameter search over train's settings."""

import os
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from kiln.cli.flags import given, with_setting_flags
from kiln.cli.train import ready_to_train
from kiln.data.indexing import begin_indexing
from kiln.data.staging import data_of
from kiln.errors import InputError
from kiln.jobs.detach import detach_into, reopen_log
from kiln.jobs.liveness import marked_alive
from kiln.jobs.notify import notifying
from kiln.jobs.shutdown_watchdog import has_terminal, start_watchdog
from kiln.jobs.sync.folder.archive import STUDY_KIND
from kiln.jobs.sync.folder.restore import catch_up_folder, require_free_for_study
from kiln.jobs.sync.session import uploading
from kiln.launch.platforms import read_cluster
from kiln.launch.rank import is_launched
from kiln.observe.formatting import format_number
from kiln.observe.json_text import to_json_text
from kiln.run_files import LOG, STUDY, STUDY_STORE, TRIALS
from kiln.rundir.folder import RunFolder, output_dir_of
from kiln.settings import Settings, resolve_settings
from kiln.settings.applicability import applicable_to
from kiln.settings.declaration import CHAT, DECLARATIONS, without_secrets
from kiln.settings.resolve import as_flags, given_in, values_given
from kiln.storage.bucket import Bucket
from kiln.trainer.setup.session import stop_for
from kiln.tune.slots import slots_for
from kiln.tune.space import Range, Space, default_space, read_space
from kiln.tune.study_file import StudyFile
from kiln.utils.printing import printable

_OF_ONE_RUN = ("dry_run", "dry_steps", "allow_changes")
_OF_THE_STUDY = ("out", "fresh", "sync", "sync_timeout")
_RESULT = ("best_value", "best_params", "best_trial", "metric", "command")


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
    config: Annotated[
        Path | None, typer.Option(envvar="KILN_CONFIG", metavar="FILE", help="Settings in TOML, YAML or JSON.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", envvar="KILN_JSON", help="Print the result as JSON.")] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background, so that closing SSH does not stop it.")
    ] = False,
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
    study_file = StudyFile(
        folder=folder,
        settings={name: value for name, value in kept if name not in (*_OF_ONE_RUN, *_OF_THE_STUDY, *searched)},
        space=searched,
        wanted=trials,
        options=[f"--parallel={parallel}"] * bool(parallel) + ["--no-prune"] * (not prune) + as_flags(synced),
    )
    is_attended = has_terminal()
    if detach:
        detach_into(folder.path, sign=STUDY, as_json=as_json)
        as_json = False
    start_watchdog(settings, folder.path, is_attended=is_attended)

    def say(text: str) -> None:
        print(printable(text), file=sys.stderr if as_json else sys.stdout, flush=True)
        if not detach:  # for `kiln runs logs`
            with suppress(OSError), (folder.path / LOG).open("a", encoding="utf-8") as log:
                print(printable(text), file=log)

    with ExitStack() as held:
        stop = held.enter_context(stop_for(settings).listening())
        notice = held.enter_context(notifying(settings.notify, folder.path))
        slots = slots_for(ready_to_train(replace(settings, out=folder.path))[1], settings, parallel)
        for context in (marked_alive(folder.path), folder.claimed()):
            held.enter_context(context)
        if settings.sync:
            require_free_for_study(folder)
            catch_up_folder(folder, Bucket(settings.sync), STUDY_KIND, fresh=settings.fresh)
            if detach:
                reopen_log(folder.path / LOG)
        if moved := study_file.open(fresh=settings.fresh):
            say(moved)
        if not folder.read(STUDY):
            study_file.write(None, "running")  # first, so that the database never exists without it
        from kiln.tune.search import Search
        from kiln.tune.study import Study

        study = Study(folder.path / STUDY_STORE, searched, seed=settings.seed, prune=prune)
        say(f"{trials} trials, {study.count_ended()} finished, {len(slots)} at a time, in {folder.path}")
        say("\n".join(f"  {name} = {values}" for name, values in searched.items()))
        with uploading(folder, settings):
            document = Search(study, study_file, slots, say).run(stop)
            say(words := _closing(document, folder.path))
        result = {"trials": study.count_ended()} | {key: document[key] for key in _RESULT} | {"out": folder.path}
        notice.done(result, words)
    if as_json:
        print(to_json_text(result, indent=2))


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


def _closing(study: dict[str, Any], out: Path) -> str:
    best = f"best: trial {study['best_trial']}, with {study['metric']} {format_number(study['best_value'])}"
    return f"{best}; its model is in {out / TRIALS / str(study['best_trial'])}\nto train it:\n{study['command']}"
