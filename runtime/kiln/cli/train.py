"""`train`. Every check that needs no torch runs before torch is imported."""

import io
import os
import sys
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli.flags import given, with_setting_flags
from kiln.cli.help import Version
from kiln.errors import InputError, KilnError, print_stderr
from kiln.jobs.child import OwnChild
from kiln.jobs.detach import detach_into
from kiln.jobs.supervisor import supervise, tell_other_nodes
from kiln.launch.outcome import Outcome, is_supervised, report_document
from kiln.launch.platforms import read_cluster
from kiln.launch.processes import TRIAL, die_with_parent
from kiln.launch.rank import OMP_UNSET, STARTED_AT, is_launched, started_at
from kiln.observe.json_sinks import SummaryPrinter
from kiln.observe.stream import Sink
from kiln.observe.terminal import Terminal
from kiln.run_files import LOG, SETTINGS
from kiln.rundir.folder import output_dir_of
from kiln.rundir.records import TrainingRecord
from kiln.settings import Settings, resolve_settings
from kiln.settings.address import sources_in
from kiln.settings.equivalents import ignored_variables
from kiln.settings.resolve import as_variables
from kiln.signals import StopSignal
from kiln.system.checks import require_usable_machine
from kiln.system.checks.finding import Finding
from kiln.system.machine import Machine
from kiln.trainer.setup.session import for_its_data, require_extras, require_recent_torch, run_training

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
    config: Annotated[
        Path | None, typer.Option(envvar="KILN_CONFIG", metavar="FILE", help="Settings in TOML, YAML or JSON.")
    ] = None,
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
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background, so that closing SSH does not stop it.")
    ] = False,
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
    if script:
        from kiln.cli.script import run_script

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
                settings = for_its_data(settings)  # the log needs the run folder's name
    child, out = _Training(settings, asked, as_json=as_json and not detach), output_dir_of(settings)
    background = partial(detach_into, out, sign=SETTINGS, as_json=as_json) if detach else None
    supervise(child, detach=(lambda: out / LOG) if is_trial else background)


class _Training(OwnChild):
    def __init__(self, settings: Settings, asked: dict[str, str], *, as_json: bool) -> None:
        super().__init__(settings, TrainingRecord(output_dir_of(settings)))
        self._asked, self._as_json = asked | {"json": "on" if as_json else "off"}, as_json

    def prepare(self) -> None:
        if not self.settings.out and not self.settings.model:
            self.settings = for_its_data(self.settings)  # the kind of data names the run folder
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
    require_extras(settings)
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
            run_training(for_its_data(settings), [Terminal(sys.stdout, sys.stderr), *sinks], checked=machine)
    finally:
        if document.getvalue():
            report_document(document.getvalue())
