"""Turns a command's result or exception into a message and an exit status."""

import os
import sys
from typing import Any, NoReturn

import typer

from kiln.errors import InputError, print_stderr
from kiln.launch.outcome import Ending, Outcome, exit_soon, is_supervised, report
from kiln.settings.equivalents import equivalent_of
from kiln.signals import Stopped, drop_lost_output


def run_to_exit(app: typer.Typer, name: str) -> NoReturn:
    try:
        status = typer.main.get_command(app).main(prog_name=name, standalone_mode=False) or 0
        outcome = Outcome(Ending.FAILED if status else Ending.DONE, status)
    except Stopped as stopped:
        exit_soon(stopped.exit_status)
        outcome = Outcome.of(stopped)
    except Exception as error:
        outcome = Outcome.of(_usage_error(error) or error)
    drop_lost_output()
    if is_supervised():  # a rank
        sys.stdout.flush()
        sys.stderr.flush()
        report(outcome)
        os._exit(0)  # any other status would make torchrun kill the ranks that are still writing their outcomes
    if outcome.cause:
        print_stderr(outcome)
    sys.exit(outcome.status)


def _usage_error(error: Any) -> InputError | None:
    """Its class comes from click or from typer, depending on typer's version."""
    if not hasattr(error, "format_message"):
        return None
    option = getattr(error, "option_name", "")
    takes_settings = (
        hasattr(error, "possibilities") and error.ctx and error.ctx.command.name in ("train", "tune", "bench")
    )
    if takes_settings and (advice := equivalent_of(option)):
        return InputError(f"there is no option {option}.", advice)
    return InputError(error.format_message(), "add --help to see this command's options.")
