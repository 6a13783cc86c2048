"""`train`. Every check that needs no torch runs before torch is imported."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from kiln.cli.exits import leave
from kiln.cli.flags import given, with_setting_flags
from kiln.cli.help import Version
from kiln.cli.ranks import processes_for
from kiln.cli.script import run_script
from kiln.errors import CudaGraphsFailed, InputError, KilnError, print_stderr
from kiln.jobs.detach import detach_into
from kiln.jobs.liveness import marked_alive
from kiln.jobs.notify import Notifier, notifying, webhook_of
from kiln.jobs.shutdown_watchdog import has_terminal, start_watchdog
from kiln.jobs.state import is_job
from kiln.jobs.sync.session import syncing
from kiln.launch.outcome import Ending, Outcome, is_supervised, leave_document
from kiln.launch.platforms import Cluster, read_cluster
from kiln.launch.processes import TRIAL, die_with_parent
from kiln.launch.rank import CUDA_GRAPHS_FAILURE, OMP_UNSET, STARTED_AT, is_launched, started_at
from kiln.launch.supervisor import Job, supervise, tell_other_nodes
from kiln.observe.json_sinks import SummaryPrinter
from kiln.observe.stream import Sink
from kiln.observe.terminal import Terminal
from kiln.run_files import SETTINGS
from kiln.rundir.folder import output_dir_of
from kiln.settings import Settings, resolve_settings
from kiln.settings.equivalents import ignored_variables
from kiln.settings.resolve import as_variables
from kiln.system.checks import require_usable_machine
from kiln.system.checks.finding import Finding
from kiln.system.machine import Machine
from kiln.trainer.setup.session import for_its_data, require_extras, require_recent_torch, run_training
from kiln.trainer.stop_signals import Stop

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
        run_script(script, asked, torchrun=torchrun, in_background=detach)
    if torchrun:
        raise InputError(
            "--torchrun is for a script.", "drop it: train starts one rank per GPU, or as many as --nproc-per-node."
        )
    if is_supervised() or os.environ.pop(TRIAL, ""):
        die_with_parent()
    os.environ[STARTED_AT] = str(started_at())
    cluster = Cluster() if is_launched() else read_cluster(os.environ)
    with _restarting_without_graphs(asked), ExitStack() as held:
        with _failing_together(cluster), Stop().listening():
            settings = resolve_settings(given(flags), os.environ, config)
            _warn_about_ignored_variables()
            if not settings.out and not settings.model and isinstance(settings.data, Path):
                with suppress(KilnError):  # it recurs below, where a failure also notifies and shuts down
                    settings = for_its_data(settings)  # the log and the watchdog need the run folder's name
            is_attended = has_terminal()
            if detach:
                detach_into(output_dir_of(settings), sign=SETTINGS, as_json=as_json)
                as_json, asked["json"] = False, "off"
            start_watchdog(settings, output_dir_of(settings), is_attended=is_attended, uploads=not cluster.node)
            # A resumed run shows as running from here on, while its data is still loading.
            is_first = not cluster.node and not is_launched() and not settings.dry_run
            if is_present := detach or (
                is_first and is_job(output_dir_of(settings)) and os.access(output_dir_of(settings), os.W_OK)
            ):
                held.enter_context(marked_alive(output_dir_of(settings)))
            notice = held.enter_context(notifying(webhook_of(settings, cluster.node), output_dir_of(settings)))
            settings, machine = ready_to_train(settings)
            processes = 1 if is_launched() else processes_for(cluster, machine, settings)
            synced = held.enter_context(ExitStack())
            synced.enter_context(syncing(settings, cluster.node))
        if processes * cluster.nodes > 1:
            if not is_present and not cluster.node:
                held.enter_context(marked_alive(output_dir_of(settings)))
            environ = as_variables(asked, os.environ) | ({} if machine.omp_threads else {OMP_UNSET: "1"})
            job = Job(cluster=cluster, processes=processes, environ=environ)
            outcome = supervise(job, settings)
            synced.close()
            notice.of_outcome(outcome)
            leave(outcome)
        summary = _train_here(settings, machine, notice, as_json=as_json)
        synced.close()
        notice.done(summary)


def _warn_about_ignored_variables() -> None:
    if not is_launched():
        for variable, advice in ignored_variables(os.environ).items():
            print_stderr(Finding("settings", "warning", f"{variable} is not a setting, and is ignored.", advice))


def _train_here(settings: Settings, machine: Machine, notice: Notifier, *, as_json: bool) -> dict[str, Any]:
    document = io.StringIO()
    sinks: list[Sink] = [SummaryPrinter(document)] if as_json else []
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            return run_training(settings, [Terminal(sys.stdout, sys.stderr), *sinks], checked=machine)
    except CudaGraphsFailed:  # the command restarts, so there is no result yet
        notice.dismiss()
        document.truncate(0)
        raise
    finally:
        if document.getvalue() and is_supervised():
            leave_document(document.getvalue())
        elif document.getvalue():
            with suppress(OSError):  # the terminal may be gone
                print(document.getvalue(), end="", flush=True)


@contextmanager
def _restarting_without_graphs(asked: dict[str, str]) -> Iterator[None]:
    """Restarts with exec, which frees the GPU memory and keeps the PID for whoever watches or signals it."""
    try:
        yield
    except CudaGraphsFailed as error:
        print_stderr(f"{error.cause} Starting again from the last checkpoint, without them.")
        # --fresh has been applied, and the shutdown watchdog is still running.
        environ = as_variables(asked | {"fresh": "off", "shutdown_when": "off"}, os.environ)
        environ |= {CUDA_GRAPHS_FAILURE: error.reason, "PYTHONSAFEPATH": "1"}
        sys.stdout.flush()
        os.execve(sys.executable, [sys.executable, "-m", "kiln", "train"], environ)


def ready_to_train(settings: Settings) -> tuple[Settings, Machine]:
    settings = for_its_data(settings)
    require_recent_torch(settings)
    require_extras(settings)
    return settings, require_usable_machine(device=settings.device, out=output_dir_of(settings))


@contextmanager
def _failing_together(cluster: Cluster) -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        if cluster.nodes == 1:
            raise
        print(error, file=sys.stderr, flush=True)
        cause = f"on node {cluster.node}, {error.cause}"
        tell_other_nodes(cluster, Outcome(Ending.FAILED, error.exit_status, cause, error.fix))
        raise typer.Exit(error.exit_status) from None
