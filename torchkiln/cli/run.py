"""`torchkiln run`."""

import os
from typing import Annotated

import typer

from torchkiln import progress
from torchkiln.cli.options import Flavor, Mirror, RequirementsOption, builder_of
from torchkiln.errors import InputError
from torchkiln.launch import run as launch
from torchkiln.launch.gpus import machine_gpus
from torchkiln.matrix.gpus import pick
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.matrix.project import host_platform


def run(
    context: typer.Context,
    cell: Annotated[str | None, typer.Argument(help="If none is named, the one that `pick` gives.")] = None,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    mirror: Mirror = None,
) -> None:
    """Build if needed, then run COMMAND as you, with the GPUs, this folder as /workspace, and the model cache."""
    if cell and not cell[0].isdigit():
        raise InputError(f"there is no cell {cell!r}.", f"a command goes after `--`: torchkiln run -- {cell}")
    builder = builder_of(context, mirror)
    matrix = builder.project.matrix
    if cell is None and matrix.run.gpus:
        cards, driver = machine_gpus()
        picked = pick(matrix, cards, driver, host_platform())
        cell = picked.cell.name
        if cards:
            progress.note(f"using {cell}: {picked.reason}")
    recipe = builder.recipe(matrix.cell(cell), flavor, requirements)
    if hub := builder.mirrors.addresses("models")[0]:
        os.environ.setdefault("HF_ENDPOINT", hub)
    # Before the build, so that a fault here does not come after minutes of it.
    options, client = launch.options(matrix.run), launch.client()
    options += launch.metrics_options(context.meta["command"])
    launch.replace_process(client, options, builder.ensure(recipe).tag, context.meta["command"])
