"""`train SCRIPT ARGS…`, `-m MODULE` or `-- COMMAND`: the start check, the process-wide settings, and the command."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from kiln.cli.command_run import run_command
from kiln.cli.exits import leave
from kiln.cli.ranks import processes_for
from kiln.cli.script_environment import FOR_SHUTDOWN, OF_A_RUN, PROCESS_WIDE, WITH_TORCHRUN, prepare_environment
from kiln.errors import InputError, print_stderr
from kiln.jobs.command.command_line import CommandLine, command_line_of, not_runnable
from kiln.jobs.detach import detach
from kiln.jobs.shutdown_watchdog import has_terminal, start_watchdog
from kiln.launch.platforms import read_cluster
from kiln.launch.supervisor import Job, supervise
from kiln.settings import Settings, resolve_settings
from kiln.settings.declaration import variable_of
from kiln.settings.spellings import usual_flag
from kiln.system.checks import require_usable_machine
from kiln.system.checks.finding import Finding
from kiln.system.environment.platform_disks import runs_folder


def run_script(words: list[str], flags: dict[str, str], *, torchrun: bool, in_background: bool = False) -> NoReturn:
    command = command_line_of(words)
    usable = PROCESS_WIDE | FOR_SHUTDOWN | (WITH_TORCHRUN if torchrun else set())
    if "out" in flags:
        usable |= OF_A_RUN | ({"json"} if in_background else set())
    for name in (name for name in flags if name not in usable):
        if name in OF_A_RUN:
            raise InputError(f"{usual_flag(name)} needs a run folder.", f"add --out FOLDER before {command.name}.")
        fix = f"put the script's own flags after {command.name}."
        raise InputError(f"{usual_flag(name)} has no effect on a script.", fix)
    as_json, flags = "json" in flags, {name: text for name, text in flags.items() if name != "json"}
    settings = resolve_settings(flags, os.environ)
    if "out" in flags:
        run_command(command, settings, flags, torchrun=torchrun, in_background=in_background, as_json=as_json)
    if "stall_timeout" in flags and settings.shutdown_when != "ended":
        raise InputError("--stall-timeout alone has no effect.", "add --shutdown-when ended or --out, or drop it.")
    if settings.sync:
        cause = f"{variable_of('sync')} is set, and nothing is uploaded."
        print_stderr(Finding("sync", "warning", cause, f"add --out FOLDER before {command.name}."))
    _become(command, settings, flags, torchrun=torchrun, in_background=in_background)


def _become(
    command: CommandLine, settings: Settings, flags: dict[str, str], *, torchrun: bool, in_background: bool
) -> NoReturn:
    machine = require_usable_machine(device=settings.device, out=None)
    cluster = read_cluster(os.environ) if torchrun else None
    processes = processes_for(cluster, machine, settings) if cluster else 1
    prepare_environment(machine, settings, processes=processes)
    is_attended = has_terminal()
    # Only its author knows how long a script may be silent.
    is_watched = "stall_timeout" in flags or bool(os.environ.get(variable_of("stall_timeout")))
    is_watched &= not (cluster and cluster.node)  # ranks on other nodes seldom print, and exit with node 0
    if in_background or is_watched or torchrun:
        os.environ["PYTHONUNBUFFERED"] = "1"
    if in_background:
        detach(
            runs_folder() / f"{Path(command.name).stem}.log",
            sign=None,
            words="`kiln runs` lists a script only if it has --out; stop this one with `kill`",
        )
    start_watchdog(settings, None, is_attended=is_attended, watches=is_watched)
    # A `train` that the script starts must not power the machine off.
    os.environ.pop(variable_of("shutdown_when"), None)
    if cluster:
        leave(supervise(Job(cluster=cluster, processes=processes, environ=os.environ, script=command.argv), settings))
    sys.stdout.flush()
    sys.stderr.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that would outlast exec
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command.argv[0], command.argv)
    except OSError as error:
        raise not_runnable(command.argv, error) from None
