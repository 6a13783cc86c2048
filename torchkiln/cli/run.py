"""`torchkiln run`."""

import os

import typer

from torchkiln import progress
from torchkiln.cli.options import CellOrPicked, Flavor, Mirror, RequirementsOption, builder_of
from torchkiln.errors import InputError
from torchkiln.launch import run as launch
from torchkiln.launch.gpus import machine_gpus
from torchkiln.matrix.gpus import pick
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.matrix.project import host_platform


def run(
    context: typer.Context,
    cell: CellOrPicked = None,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    mirror: Mirror = None,
) -> None:
    """Run a command in a container, building its image if needed.

    COMMAND runs as your user, with the GPUs, your model cache, and the current folder mounted at /workspace.

    \b
    Examples:
      torchkiln run -- train --data pets
      torchkiln run 2.10.0-cuda12.8 --flavor dev -- bash
    """
    if cell and not cell[0].isdigit():
        raise InputError(f"there is no cell {cell!r}.", f"a command goes after `--`: torchkiln run -- {cell}")
    builder = builder_of(context, mirror)
    matrix = builder.project.matrix
    if cell is None and matrix.run.gpus:
        gpus, driver = machine_gpus()
        picked = pick(matrix, gpus, driver, host_platform())
        cell = picked.cell.name
        if gpus:
            progress.note(f"using {cell}: {picked.reason}")
    recipe = builder.recipe(matrix.cell(cell), flavor, requirements)
    if hub := builder.mirrors.addresses("models")[0]:
        os.environ.setdefault("HF_ENDPOINT", hub)
    # Checked first, so that an error here does not come after minutes of building.
    options, client = launch.options(matrix.run), launch.client()
    options += launch.metrics_options(context.meta["command"])
    launch.replace_process(client, options, builder.ensure(recipe).tag, context.meta["command"])
