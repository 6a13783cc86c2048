"""`train --out DIR COMMAND…`: the command as a run."""

import math
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from kiln.cli.exits import leave
from kiln.cli.script_environment import OF_A_RUN, PROCESS_WIDE, WITH_TORCHRUN, prepare_environment
from kiln.errors import print_stderr
from kiln.jobs.command.command_line import CommandLine
from kiln.jobs.command.folder_setup import is_only_unsent, open_command_folder, require_apart_from_code
from kiln.jobs.command.run import CommandRun, closing_words, run_recorded, run_unrecorded
from kiln.jobs.command.secrets import Secrets
from kiln.jobs.detach import detach_into, reopen_log
from kiln.jobs.liveness import marked_alive
from kiln.jobs.notify import notifying, webhook_of
from kiln.jobs.shutdown_watchdog import has_terminal, start_watchdog
from kiln.jobs.sync.session import uploading
from kiln.launch.outcome import Ending, Outcome
from kiln.launch.platforms import read_cluster
from kiln.launch.rank import STARTED_AT, is_launched, speaks_for_job, started_at
from kiln.run_files import COMMAND, LOG
from kiln.rundir.command_folder import require_free_for_command
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings
from kiln.settings.declaration import variable_of, without_secrets
from kiln.settings.resolve import as_flags, values_given
from kiln.settings.value_types import seconds_of
from kiln.system.checks import require_usable_machine
from kiln.system.machine import Gpu
from kiln.trainer.setup.session import require_extras
from kiln.trainer.stop_signals import Stop


def run_command(
    command: CommandLine,
    settings: Settings,
    flags: dict[str, str],
    *,
    torchrun: bool,
    in_background: bool,
    as_json: bool,
) -> NoReturn:
    assert settings.out
    os.environ[STARTED_AT] = str(started_at())
    folder, secrets = RunFolder(settings.out), Secrets(command.words, os.environ, command.shell_text)
    given = {name for name, value in values_given(flags, os.environ, None).items() if value is not None}
    usable = PROCESS_WIDE | OF_A_RUN | (WITH_TORCHRUN if torchrun else set())
    stored = {
        name: value for name, value in without_secrets(settings).items() if name in given & usable - {"out", "fresh"}
    }
    cluster = None if is_launched() else read_cluster(os.environ)
    node, nodes = (cluster.node, cluster.nodes) if cluster else (0, 1)
    is_first, is_attended = speaks_for_job(node), has_terminal()
    with Stop().listening():
        require_extras(Settings(metrics_port=settings.metrics_port, price=settings.price, prices=settings.prices))
        require_free_for_command(folder)
        require_apart_from_code(folder, settings, command)
        if in_background:
            detach_into(folder.path, sign=COMMAND, as_json=as_json)
        # The run itself watches for a stall.
        start_watchdog(settings, folder.path if is_first else None, is_attended=is_attended, watches=False)
    with notifying(webhook_of(settings, node), folder.path) as notice, ExitStack() as held:
        with Stop().listening():
            argv, gpus = _prepare(command, settings, stored, torchrun=torchrun)
            if is_first:
                for context in (marked_alive(folder.path), folder.claimed()):
                    held.enter_context(context)
                open_command_folder(folder, settings, secrets.arguments)
                if in_background:
                    reopen_log(folder.path / LOG)
        run = CommandRun(
            name=command.name,
            argv=argv,
            environ=_environment(folder.path),
            settings=settings,
            is_script=command.argv[0] == sys.executable and not torchrun,
            # Only its author knows whether a command can start again, and how long it may be silent.
            max_restarts=settings.max_restarts if "max_restarts" in given else 0,
            stall_seconds=seconds_of(settings.stall_timeout) if "stall_timeout" in given and is_first else math.inf,
        )
        if not is_first:
            outcome = run_unrecorded(run)
        else:
            record = {"name": command.name, "command": secrets.arguments, "cwd": Path.cwd(), "settings": stored}
            record |= {"torchrun": torchrun, "has_secrets": secrets.arguments != command.words}
            is_finished = is_only_unsent(folder, settings, secrets.arguments)
            with uploading(folder, settings):
                if is_finished:
                    print_stderr("this run has finished, and only its upload is left")
                    outcome = Outcome(Ending.DONE, 0)
                else:
                    outcome = run_recorded(
                        run, folder, record, secrets, gpus=gpus, nodes=nodes, is_detached=in_background
                    )
            if outcome.ending == Ending.DONE:
                notice.done(folder.summary(), closing_words(command.name, folder.summary()))
            else:
                notice.ended(folder.summary()["status"], outcome.cause)
    leave(Outcome(outcome.ending, outcome.status))


def _prepare(
    command: CommandLine, settings: Settings, stored: dict[str, object], *, torchrun: bool
) -> tuple[list[str], tuple[Gpu, ...]]:
    """The program to start, and the GPUs that it may use."""
    machine = require_usable_machine(device=settings.device, out=settings.out)
    if torchrun:  # `train` without --out launches the ranks
        flags = as_flags({name: value for name, value in stored.items() if name in PROCESS_WIDE | WITH_TORCHRUN})
        argv = [sys.executable, "-m", "kiln", "train", "--torchrun", *flags, *command.words]
    else:
        argv = command.argv
        prepare_environment(machine, settings, processes=1)
    if settings.device == "cpu" or not machine.gpus:
        return argv, ()
    return argv, (machine.gpus[machine.index_of(settings.device)],) if ":" in settings.device else machine.gpus


def _environment(out: Path) -> dict[str, str]:
    """A `train` that the command starts must not sync, notify or power off a second time."""
    own = {STARTED_AT, *map(variable_of, [*OF_A_RUN, "shutdown_when", "json"])}
    environ = {name: text for name, text in os.environ.items() if name not in own}
    return {"PYTHONUNBUFFERED": "1"} | environ | {variable_of("out"): str(out.absolute())}
