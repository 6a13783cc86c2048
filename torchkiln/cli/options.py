"""Options and helpers that several commands share."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Table

from torchkiln import __version__
from torchkiln.cli.help import Command
from torchkiln.clients.store import Store
from torchkiln.errors import InputError
from torchkiln.image.builder import Builder
from torchkiln.matrix.model import Cell
from torchkiln.matrix.project import Project

CELL_HELP = "Cell: one PyTorch and CUDA combination from `torchkiln list`."
CELLS_HELP = "Cells: PyTorch and CUDA combinations from `torchkiln list`."

Cells = Annotated[
    list[str] | None, typer.Argument(metavar="[CELL]...", help=f"{CELLS_HELP} Default: the matrix's default cell.")
]
CellOrDefault = Annotated[
    str | None, typer.Argument(metavar="[CELL]", help=f"{CELL_HELP} Default: the matrix's default cell.")
]
CellOrPicked = Annotated[
    str | None, typer.Argument(metavar="[CELL]", help=f"{CELL_HELP} Default: the one that `torchkiln pick` chooses.")
]
AllCells = Annotated[bool, typer.Option("--all", help="Use every cell of the matrix.")]
Flavor = Annotated[
    str, typer.Option("--flavor", "--flavour", metavar="NAME", help="Flavor of the image, such as runtime or dev.")
]
Mirror = Annotated[
    list[str] | None,
    typer.Option(
        envvar="TORCHKILN_MIRROR",
        metavar="NAME",
        help="Mirror profile to download from, such as aliyun or tsinghua. Repeat it to try several in order.",
    ),
]
RequirementsOption = Annotated[
    Path | None,
    typer.Option(
        "--requirements", "-r", metavar="FILE", help="A pip requirements file to install on top of the cell's packages."
    ),
]
Locked = Annotated[
    bool,
    typer.Option(
        "--locked", help="Fail if a lock is missing or stale, or a locked system package is no longer available."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON on standard output.")]


class TakesCommand(Command):
    """Keeps the words after `--` from the parser, which could not tell them from the command's own arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def _show_version(context: typer.Context, value: bool) -> None:
    if value and not context.resilient_parsing:
        print(f"torchkiln {__version__}")
        raise typer.Exit


def choose_matrix(
    context: typer.Context,
    matrix: Annotated[
        Path | None,
        typer.Option(
            envvar="TORCHKILN_MATRIX",
            metavar="PATH",
            help="Matrix file, or the folder that holds images/matrix.toml. "
            "Default: images/matrix.toml in or above the current folder, or else the built-in matrix.",
        ),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    context.obj = matrix


def project_of(context: typer.Context) -> Project:
    return Project.load(context.obj) if context.obj else Project.find()


def builder_of(
    context: typer.Context, mirrors: list[str] | None, *, locked: bool = False, no_cache: bool = False
) -> Builder:
    project = project_of(context)
    return Builder(project, project.mirrors(mirrors or ()), Store(), locked=locked, no_cache=no_cache)


def chosen_cells(project: Project, names: list[str] | None, everything: bool = False) -> list[Cell]:
    if everything and names:
        raise InputError("--all was given together with cells.", "give one or the other.")
    if everything:
        return list(project.matrix.cells)
    return [project.matrix.cell(name) for name in dict.fromkeys(names or ())] or [project.matrix.cell()]


def require_key_file(key: str | None) -> None:
    if key and "://" not in key and not key.startswith("pkcs11:") and not Path(key).is_file():
        raise InputError(
            "--key is not the path of a file.",
            "give a file that `cosign generate-key-pair` wrote, or a KMS URI.",
        )


def exit_on_signal(number: int, frame: object) -> NoReturn:
    """A signal handler that raises SystemExit, so that the command still cleans up."""
    sys.exit(128 + number)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=200).print(table)
