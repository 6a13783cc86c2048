"""The console scripts `kiln` and `train`. Importing this imports no torch."""

import sys
from importlib import import_module
from typing import NoReturn

import typer

from kiln.cli.exits import run_to_exit
from kiln.cli.help import CONTEXT, Command, Version, new_app
from kiln.system import environment

_COMMANDS = (
    "check",
    "train",
    "bench",
    "data",
    "fetch",
    "eval",
    "predict",
    "chat",
    "merge",
    "export",
    "tune",
    "report",
    "gpus",
    "runs",
)
"""Each has a module of its name."""


def _program(version: Version = None) -> None:
    """Check the GPU, train a model, and use the result."""


def kiln_app(only: str | None = None) -> typer.Typer:
    """If `only` names a command, the others are not imported, which would take longer than many of them run."""
    app = new_app()
    app.callback()(_program)
    for name in [only] if only in _COMMANDS else _COMMANDS:
        module = import_module(f"kiln.cli.{name}")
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
