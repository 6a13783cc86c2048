"""Runs a command to its end, and again after each crash."""

import os
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from kiln.errors import print_stderr
from kiln.jobs.command.attempt import PAUSED, Exit, Limits, wait_for_exit
from kiln.jobs.command.failures import Failure, failure_of, oom_kills
from kiln.jobs.command.output import Output, captured
from kiln.jobs.command.processes import Processes, command_processes
from kiln.jobs.command.progress import REPORT_TO
from kiln.jobs.command.recorder import Recorder
from kiln.jobs.command.secrets import Secrets
from kiln.jobs.command.sinks import Messages
from kiln.jobs.sync.folder.restore import repair_folder
from kiln.launch.outcome import Ending, Outcome
from kiln.launch.rank import started_at
from kiln.observe.formatting import format_duration
from kiln.run_files import LOG
from kiln.rundir.command_folder import write_command
from kiln.rundir.folder import RunFolder
from kiln.rundir.upload_rate import UploadTime, uploaded_checkpoint_bytes
from kiln.settings import Settings
from kiln.settings.value_types import seconds_of
from kiln.storage.bucket import Bucket
from kiln.system.machine import Gpu
from kiln.utils.signals import STOP_SIGNALS

_SECONDS_TO_STOP = 30


@dataclass(frozen=True, kw_only=True)
class CommandRun:
    name: str
    argv: list[str]
    environ: dict[str, str]
    settings: Settings
    is_script: bool
    """Whether the process is the user's own Python, and not a shell or a launcher."""
    max_restarts: int
    stall_seconds: float


def run_recorded(
    run: CommandRun,
    folder: RunFolder,
    record: dict[str, Any],
    secrets: Secrets,
    *,
    gpus: tuple[Gpu, ...],
    nodes: int,
    is_detached: bool,
) -> Outcome:
    began = time.monotonic()
    with ExitStack() as held:
        processes = held.enter_context(command_processes())
        output = held.enter_context(captured(folder.path / LOG, secrets, is_shown=not is_detached))
        held.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, lambda *_: output.resize()))
        recorder = Recorder(folder, record, run.settings, gpus, processes, held, nodes=nodes)
        exit, failure = _attempts(run, processes, _limits(run, folder, recorder), recorder, output)
        summary = recorder.end(exit, failure, time.monotonic() - began)
        outcome = _outcome(exit, failure)
        print_stderr(outcome if outcome.cause else f"done: {closing_words(run.name, summary)}")
        if summary.get("cost"):
            print_stderr(summary["cost"]["text"])
        print_stderr(f"the run is in {folder.path}")
        output.take_tail()  # so that the log is complete before the summary says so
        write_command(folder, record, summary)
    return outcome


def run_unrecorded(run: CommandRun) -> Outcome:
    """On a job's other nodes, which restart and stop as node 0 does."""
    with command_processes() as processes:
        return _outcome(*_attempts(run, processes, _limits(run, None, None), None, None))


def closing_words(name: str, summary: dict[str, Any]) -> str:
    steps = f", at step {summary['steps']:,}" if summary["steps"] else ""
    return f"{name} finished in {format_duration(summary['seconds'])}{steps}"


def _attempts(
    run: CommandRun, processes: Processes, limits: Limits, recorder: Recorder | None, output: Output | None
) -> tuple[Exit, Failure | None]:
    environ = run.environ | ({REPORT_TO: os.fspath(recorder.progress.path)} if recorder else {})
    restarts = 0
    while True:
        kills = oom_kills()
        if recorder:
            recorder.begin()
        processes.start(run.argv, environ)
        exit = wait_for_exit(processes, limits, recorder.poll if recorder else lambda: None)
        tail, failure = output.take_tail() if output else "", None
        if exit.silence:
            cause = f"{run.name} made no progress for {exit.silence:.0f} s, and was stopped."
            failure = Failure(cause, "run it again; if it was only slow, raise --stall-timeout.")
        elif exit.status and not exit.is_stopped:
            failure = failure_of(run.name, exit.status, tail, has_oom_kill=oom_kills() > kills)
        if failure:
            processes.kill()  # what is left of it may hold a GPU
        if recorder:
            recorder.exited(exit, failure, tail, is_script=run.is_script)
        is_signalled = any(number in STOP_SIGNALS for number in processes.pass_signals_on())
        if not failure or restarts == run.max_restarts or is_signalled or limits.is_time_to_stop:
            return exit, failure
        restarts += 1
        (recorder.note if recorder else print_stderr)(f"restart {restarts} of {run.max_restarts}: {failure.cause}")
        if recorder and run.settings.sync:
            repair_folder(recorder.folder, Bucket(run.settings.sync))


def _limits(run: CommandRun, folder: RunFolder | None, recorder: Recorder | None) -> Limits:
    if not run.settings.time_limit:
        return Limits(stall_seconds=run.stall_seconds)
    limit = seconds_of(run.settings.time_limit)
    upload = folder and UploadTime.of(folder, run.settings, Messages().handle)

    def seconds_to_stop() -> float:
        saving = 2 * (recorder.progress.step_seconds + recorder.progress.save_seconds) if recorder else 0
        uploading = upload.seconds(uploaded_checkpoint_bytes(folder)) if folder and upload else 0
        return min(_SECONDS_TO_STOP + saving + uploading, limit / 2)

    return Limits(started_at() + limit, seconds_to_stop, run.stall_seconds)


def _outcome(exit: Exit, failure: Failure | None) -> Outcome:
    if failure:
        return Outcome(Ending.FAILED, 1 if exit.silence else exit.status, failure.cause, failure.fix)
    if exit.is_at_time_limit:
        return Outcome(Ending.STOPPED, PAUSED, "paused at the time limit; run the same command again to resume")
    if exit.signal_number:
        return Outcome(Ending.STOPPED, exit.status, f"stopped by {signal.Signals(exit.signal_number).name}")
    return Outcome(Ending.DONE, 0)
