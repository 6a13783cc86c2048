"""`train`, for a built-in task or for a script. Every check that needs no torch runs before torch is imported."""

import io
import os
import shlex
import signal
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from kiln.cli.options import ConfigFile, Detach, Version, given, with_setting_flags
from kiln.errors import Finding, InputError, KilnError, print_stderr
from kiln.jobs.child import OwnChild
from kiln.jobs.command import CommandChild, CommandLine, command_line_of, prepare_environment
from kiln.jobs.logs import detach, detach_into
from kiln.jobs.supervisor import supervise, tell_other_nodes
from kiln.launch.platforms import read_cluster
from kiln.launch.processes import TRIAL, die_with_parent, not_runnable
from kiln.launch.rank import OMP_UNSET, STARTED_AT, Outcome, is_launched, is_supervised, report_document, started_at
from kiln.observe.events import Sink, SummaryPrinter
from kiln.observe.terminal import Terminal
from kiln.run_files import COMMAND, LOG, SETTINGS
from kiln.rundir.folder import output_dir_of
from kiln.rundir.records import TrainingRecord
from kiln.settings import Settings, resolve_settings
from kiln.settings.declaration import SMALL_MODEL, Job, flag_of, settings_for, variable_of, without_secrets
from kiln.settings.resolve import as_variables, ignored_variables, values_given
from kiln.settings.value_types import sources_in
from kiln.signals import StopSignal, handling
from kiln.system.checks import require_usable_machine
from kiln.system.environment import runs_folder
from kiln.system.machine import Machine
from kiln.trainer.session import check_monitoring_settings, require_recent_torch, run_training, with_data_defaults

# Everything after a script's name is the script's.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


@with_setting_flags()
def train(
    script: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SCRIPT | -m MODULE | -- COMMAND] [ARGS…]",
            help="Run your own Python or shell script, module or command instead. With --out, it is a run.",
        ),
    ] = None,
    config: ConfigFile = None,
    as_json: Annotated[
        bool, typer.Option("--json", envvar="KILN_JSON", help="Print only the summary, as JSON, on standard output.")
    ] = False,
    torchrun: Annotated[
        bool, typer.Option("--torchrun", help="Launch the script with torchrun, by default one process per GPU.")
    ] = False,
    resume_args: Annotated[
        str | None,
        typer.Option(metavar="ARGS", help="Arguments to add to your own command once its run folder has a checkpoint."),
    ] = None,
    detach: Detach = False,
    version: Version = None,
    **flags: str | bool | None,
) -> None:
    """Fine-tune a model on images or text, or train your own task or script.

    \b
    Examples:
      train                                            a small CNN on digits, as a first test
      train --data pets --model resnet50 --epochs 5    image classification, one folder per class
      train --data reviews.csv --lr 2e-5               text classification
      train --data corpus.txt --objective causal-lm    a language model
      train --data pets --nproc-per-node 4             on four GPUs; by default, on all
      train --task my_task.py                          your own model, dataset and loss
      train --out runs/sft sft.py --lr 1e-5            your own script, with a log, a report and --sync

    Run the same command again to resume from the last checkpoint. Every setting is also a key of --config FILE and
    an environment variable: --batch-size is batch_size and KILN_BATCH_SIZE.
    """
    asked = given(flags | {"config": str(config) if config else None, "json": as_json or None})
    if os.environ.get("KILN_FETCH_ONLY"):  # for a machine that reaches the hub only while `torchkiln run --host` waits
        if not script:
            _fetch_model_of(resolve_settings(given(flags), os.environ, config))
        return
    if script:
        run_script(script, asked, torchrun=torchrun, in_background=detach, resume_args=resume_args)
    if torchrun:
        fix = "drop it: train starts one rank per GPU, or as many as --nproc-per-node."
        raise InputError("--torchrun is for a script.", fix)
    if resume_args is not None:
        raise InputError("--resume-args is for a script.", "drop it: the same train command resumes by itself.")
    is_trial = bool(os.environ.pop(TRIAL, ""))
    if is_supervised() or is_trial:
        die_with_parent()
    os.environ[STARTED_AT] = str(started_at())
    with StopSignal().listening():
        settings = _resolve_on_every_node(given(flags), config)
        if is_supervised():  # a rank
            _train_here(settings, None, as_json=as_json)
            return
        places = [source.place for source in sources_in(settings.data)]
        if not settings.out and not settings.model and all(isinstance(place, Path) for place in places):
            with suppress(KilnError):  # it recurs later, where a failure also notifies and shuts down
                settings = with_data_defaults(settings)  # the log needs the run folder's name
    child, out = _Training(settings, asked, as_json=as_json and not detach), output_dir_of(settings)
    background = partial(detach_into, out, marker_file=SETTINGS, as_json=as_json) if detach else None
    supervise(child, detach=(lambda: out / LOG) if is_trial else background)


def _fetch_model_of(settings: Settings) -> None:
    from kiln.tasks.models import fetch_model

    name = with_data_defaults(settings).model_name
    if not settings.task and name != SMALL_MODEL and not Path(name).exists():
        with suppress(InputError):  # such as a model with no weights; the run reports any real fault
            fetch_model(name)


class _Training(OwnChild):
    def __init__(self, settings: Settings, asked: dict[str, str], *, as_json: bool) -> None:
        super().__init__(settings, TrainingRecord(output_dir_of(settings)))
        self._asked, self._as_json = asked | {"json": "on" if as_json else "off"}, as_json

    def prepare(self) -> None:
        if not self.settings.out and not self.settings.model:
            self.settings = with_data_defaults(self.settings)  # the kind of data names the run folder
            self.record = TrainingRecord(output_dir_of(self.settings))
        self._machine = checked_machine(self.settings)
        ranks = 1 if is_launched() else self.count_ranks(self._machine)
        self.ranks = ranks if ranks * self.cluster.nodes > 1 else 0
        self.rank_variables = as_variables(self._asked, os.environ)
        self.rank_variables |= {} if self._machine.omp_threads else {OMP_UNSET: "1"}

    def work(self) -> None:
        _train_here(self.settings, self._machine, as_json=self._as_json)


def checked_machine(settings: Settings) -> Machine:
    require_recent_torch(settings)
    check_monitoring_settings(settings)
    return require_usable_machine(device=settings.device, out=output_dir_of(settings))


def _resolve_on_every_node(flags: dict[str, str], config: Path | None) -> Settings:
    cluster = None if is_launched() else read_cluster(os.environ)
    try:
        settings = resolve_settings(flags, os.environ, config)
    except KilnError as error:
        if not cluster or cluster.nodes == 1:
            raise
        print_stderr(error)
        tell_other_nodes(cluster, Outcome.of(error))
        raise typer.Exit(error.exit_status) from None
    for variable, advice in ignored_variables(os.environ).items() if cluster else ():
        print_stderr(Finding("settings", "warning", f"{variable} is not a setting, and is ignored.", advice))
    return settings


def _train_here(settings: Settings, machine: Machine | None, *, as_json: bool) -> None:
    document = io.StringIO()
    sinks: list[Sink] = [SummaryPrinter(document)] if as_json else []
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            run_training(with_data_defaults(settings), [Terminal(sys.stdout, sys.stderr), *sinks], checked=machine)
    finally:
        if document.getvalue():
            report_document(document.getvalue())


def run_script(
    words: list[str], flags: dict[str, str], *, torchrun: bool, in_background: bool, resume_args: str | None
) -> NoReturn:
    command, is_run = command_line_of(words), "out" in flags
    usable, of_a_run = settings_for(Job.SCRIPT), settings_for(Job.SCRIPT_WITH_OUT)
    if torchrun:
        usable |= settings_for(Job.SCRIPT_WITH_TORCHRUN)
    if is_run:
        usable |= of_a_run
    for name in [*flags, *([] if resume_args is None or is_run else ["resume_args"])]:
        if name in (*of_a_run, "resume_args") and name not in usable:
            raise InputError(f"{flag_of(name)} needs a run folder.", f"add --out FOLDER before {command.name}.")
        if name not in usable and not (name == "json" and is_run and in_background):
            fix = f"put the script's own flags after {command.name}."
            raise InputError(f"{flag_of(name)} has no effect on a script.", fix)
    as_json, flags = "json" in flags, {name: text for name, text in flags.items() if name != "json"}
    settings = resolve_settings(flags, os.environ)
    if not is_run:
        settings = _without_a_run(command, settings, flags)
        if not (torchrun or in_background or settings.shutdown_when):
            _exec_command(command, settings)
    given = {name for name, value in values_given(flags, os.environ, None).items() if value is not None}
    stored = {
        name: value for name, value in without_secrets(settings).items() if name in given & usable - {"out", "fresh"}
    }
    if not is_run and settings.shutdown_when != "ended":
        stored.pop("stall_timeout", None)
    os.environ[STARTED_AT] = str(started_at())
    child = CommandChild(command, settings, stored, torchrun=torchrun, resume_args=_split(resume_args))
    if settings.out:
        child.require_own_folder()
        background = partial(detach_into, settings.out, marker_file=COMMAND, as_json=as_json)
    else:
        advice = "`kiln runs` lists a script only if it has --out; stop this one with `kill`"
        background = partial(detach, runs_folder() / f"{Path(command.name).stem}.log", marker_file=None, words=advice)
    supervise(child, detach=background if in_background else None, is_logged=is_run)


def _without_a_run(command: CommandLine, settings: Settings, flags: dict[str, str]) -> Settings:
    """The variables for these settings are meant for a `train` or a `kiln.fit` within the script."""
    if "stall_timeout" in flags and settings.shutdown_when != "ended":
        raise InputError("--stall-timeout alone has no effect.", "add --shutdown-when ended or --out, or drop it.")
    if settings.sync:
        cause = f"{variable_of('sync')} is set, and nothing is uploaded."
        print_stderr(Finding("sync", "warning", cause, f"add --out FOLDER before {command.name}."))
    return replace(settings, out=None, sync=None, notify=None, time_limit=None, dry_run=False)


def _split(resume_args: str | None) -> list[str] | None:
    try:
        return None if resume_args is None else shlex.split(resume_args)
    except ValueError as error:
        raise InputError(f"--resume-args cannot be split into words: {error}.", "quote it as a shell would.") from None


def _exec_command(command: CommandLine, settings: Settings) -> NoReturn:
    """With nothing to supervise, the command takes this process's place."""
    prepare_environment(require_usable_machine(device=settings.device, out=None), settings, processes=1)
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        with handling((signal.SIGPIPE, signal.SIGXFSZ), signal.SIG_DFL):  # Python ignores them, which outlasts exec
            os.execvp(command.argv[0], command.argv)
    except OSError as error:
        raise not_runnable(command.argv, error) from None
