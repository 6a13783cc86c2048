"""`torchkiln run`."""

import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from torchkiln.cli.options import Flavor, Mirror, builder_of
from torchkiln.errors import InputError
from torchkiln.launch import run as launch
from torchkiln.matrix.model import BASE_FLAVOR


class RunCommand(TyperCommand):
    """Takes what follows `--` away from the parser, which would not say where the cell ends."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def run(
    context: typer.Context,
    cell: Annotated[str | None, typer.Argument(help="The matrix's default cell if none is named.")] = None,
    flavor: Flavor = BASE_FLAVOR,
    mirror: Mirror = None,
) -> None:
    """Build if needed, then run COMMAND as you, with the GPUs, this folder as /workspace, and the model cache."""
    if cell and not cell[0].isdigit():
        raise InputError(f"there is no cell {cell!r}.", f"a command goes after `--`: torchkiln run -- {cell}")
    builder = builder_of(context, mirror)
    recipe = builder.recipe(builder.project.matrix.cell(cell), flavor)
    if hub := builder.mirrors.addresses("models")[0]:
        os.environ.setdefault("HF_ENDPOINT", hub)
    # Before the build, so that a fault here does not come after minutes of it.
    options, program = launch.options(builder.project.matrix.run), launch.docker_program()
    launch.replace_process(program, options, builder.ensure(recipe).tag, context.meta["command"])
