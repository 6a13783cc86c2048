"""The console scripts `kiln` and `train`. Importing this imports no torch."""

from typing import NoReturn

import typer

from kiln.cli import runs
from kiln.cli.bench import bench
from kiln.cli.chat import chat
from kiln.cli.check import check
from kiln.cli.data import data
from kiln.cli.eval import evaluate
from kiln.cli.exits import run_to_exit
from kiln.cli.export import export
from kiln.cli.fetch import fetch
from kiln.cli.gpus import gpus
from kiln.cli.help import CONTEXT, Command, Version, new_app
from kiln.cli.merge import merge
from kiln.cli.predict import predict
from kiln.cli.report import report
from kiln.cli.train import CONTEXT_SETTINGS, train
from kiln.cli.tune import tune
from kiln.system import environment


def _program(version: Version = None) -> None:
    """Check the GPU, train a model, and use the result."""


def kiln_app() -> typer.Typer:
    app = new_app()
    app.callback()(_program)
    app.command(cls=Command)(check)
    app.command(cls=Command, context_settings=CONTEXT_SETTINGS)(train)
    for command in (bench, data, fetch, evaluate, predict, chat, merge, export, tune, report, gpus):
        app.command("eval" if command is evaluate else None, cls=Command)(command)
    app.add_typer(runs.app, name="runs")
    return app


def main() -> NoReturn:
    environment.prepare()
    run_to_exit(kiln_app(), "kiln")


def train_main() -> NoReturn:
    environment.prepare()
    app = new_app()
    app.command(cls=Command, context_settings=CONTEXT | CONTEXT_SETTINGS)(train)
    run_to_exit(app, "train")
