"""The console scripts `kiln` and `train`, and their exit statuses. A command's module is imported when it is used."""

import os
import sys
from importlib import import_module
from typing import Any, NoReturn

import typer

from kiln.cli.options import CONTEXT, Command, Version, new_app
from kiln.errors import InputError, print_stderr
from kiln.launch.rank import Ending, Outcome, exit_soon, is_supervised, report
from kiln.settings.resolve import equivalent_of
from kiln.signals import Stopped, drop_lost_output
from kiln.system import environment

_COMMANDS = {
    "check": "system",
    "train": "train",
    "bench": "tune",
    "data": "data",
    **dict.fromkeys(("fetch", "eval", "predict", "chat", "merge", "export"), "inference"),
    "tune": "tune",
    "report": "runs",
    "gpus": "system",
    "runs": "runs",
}
"""Each command's module."""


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


def _program(version: Version = None) -> None:
    """Check the GPU, train a model, and use the result."""


def kiln_app(only: str | None = None) -> typer.Typer:
    """If `only` names a command, the others are not imported, which would take longer than many of them run."""
    app = new_app()
    app.callback()(_program)
    for name in [only] if only in _COMMANDS else _COMMANDS:
        module = import_module(f"kiln.cli.{_COMMANDS[name]}")
        if name == "runs":
            app.add_typer(module.app, name=name)
        else:
            register = app.command(name, cls=Command, context_settings=getattr(module, "CONTEXT_SETTINGS", None))
            register(getattr(module, "evaluate" if name == "eval" else name))
    return app


def main() -> NoReturn:
    environment.prepare()
    run_to_exit(kiln_app(*sys.argv[1:2]), "kiln")


def train_main() -> NoReturn:
    from kiln.cli.train import CONTEXT_SETTINGS, train

    environment.prepare()
    app = new_app()
    app.command(cls=Command, context_settings=CONTEXT | CONTEXT_SETTINGS)(train)
    run_to_exit(app, "train")
