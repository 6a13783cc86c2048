"""`train SCRIPT ARGS…`, `-m MODULE` or `-- COMMAND`."""

import os
import shlex
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from kiln.errors import InputError, print_stderr
from kiln.jobs.command.child import CommandChild
from kiln.jobs.command.command_line import CommandLine, command_line_of
from kiln.jobs.command.environment import prepare_environment
from kiln.jobs.detach import detach, detach_into
from kiln.jobs.supervisor import supervise
from kiln.launch.processes import not_runnable
from kiln.launch.rank import STARTED_AT, started_at
from kiln.run_files import COMMAND
from kiln.settings import Settings, resolve_settings
from kiln.settings.declaration import Job, flag_of, settings_for, variable_of, without_secrets
from kiln.settings.resolve import values_given
from kiln.signals import handling
from kiln.system.checks import require_usable_machine
from kiln.system.checks.finding import Finding
from kiln.system.environment.platform_disks import runs_folder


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
        background = partial(detach_into, settings.out, sign=COMMAND, as_json=as_json)
    else:
        advice = "`kiln runs` lists a script only if it has --out; stop this one with `kill`"
        background = partial(detach, runs_folder() / f"{Path(command.name).stem}.log", sign=None, words=advice)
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
