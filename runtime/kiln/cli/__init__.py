"""The console scripts `kiln` and `train`. Importing this imports no torch."""

from typing import NoReturn

import typer

from kiln.cli import runs
from kiln.cli.bench import bench
from kiln.cli.check import check
from kiln.cli.data import data
from kiln.cli.exits import run_to_exit
from kiln.cli.export import export
from kiln.cli.fetch import fetch
from kiln.cli.gpus import gpus
from kiln.cli.predict import predict
from kiln.cli.report import report
from kiln.cli.train import CONTEXT_SETTINGS, train
from kiln.cli.tune import tune
from kiln.system import environment


def main() -> NoReturn:
    environment.prepare()
    app = typer.Typer(add_completion=False, help="Checks this machine, trains on it, and puts the result to use.")
    app.command("check")(check)
    app.command("train", context_settings=CONTEXT_SETTINGS)(train)
    app.command("bench")(bench)
    app.command("data")(data)
    app.command("fetch")(fetch)
    app.command("predict")(predict)
    app.command("export")(export)
    app.command("tune")(tune)
    app.command("report")(report)
    app.command("gpus")(gpus)
    app.add_typer(runs.app, name="runs")
    run_to_exit(app, "kiln")


def train_main() -> NoReturn:
    environment.prepare()
    app = typer.Typer(add_completion=False)
    app.command(context_settings=CONTEXT_SETTINGS)(train)
    run_to_exit(app, "train")
