"""What the commands share: the layout of --help, options, and output."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Table
from typer import Argument, Option
from typer.core import TyperCommand, TyperGroup

from torchkiln import __version__
from torchkiln.clients.store import Store
from torchkiln.errors import InputError
from torchkiln.image.builder import Builder
from torchkiln.matrix.model import Cell
from torchkiln.matrix.project import Project


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(help_row(param)[0] for param in self.params if param.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_params(self.get_params(ctx), formatter)


class Group(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_params(self.get_params(ctx), formatter)
        self.format_commands(ctx, formatter)


def help_row(param: Any) -> tuple[str, str]:
    """A parameter as it is typed, and its description."""
    if param.param_type_name == "argument":
        return param.metavar, param.help
    flags = ", ".join(sorted(param.opts, key=len))
    sentences = [param.help]
    if param.is_flag:
        typed = " / ".join([flags, *param.secondary_opts])
    else:
        typed = f"{flags} {param.metavar}"
        if param.required:
            sentences.append("Required.")
        elif param.default is not None:
            sentences.append(f"Default: {param.default}.")
    if param.envvar:
        sentences.append(f"Environment variable: {param.envvar}.")
    return typed, " ".join(sentences)


def _write_params(params: list[Any], formatter: Any) -> None:
    for kind, section in (("argument", "Arguments"), ("option", "Options")):
        if rows := [help_row(param) for param in params if param.param_type_name == kind and not param.hidden]:
            with formatter.section(section):
                formatter.write_dl(rows)


Repeated = list[str] | None
CELL_HELP = "Cell: one PyTorch and CUDA combination from `torchkiln list`."
CELLS_HELP = "Cells: PyTorch and CUDA combinations from `torchkiln list`."
REQUIREMENTS_FORMATS = (
    "What to install on top of the cell: a pip requirements file, pyproject.toml, setup.py, uv.lock, pylock.toml or "
    "conda's environment.yml."
)

Cells = Annotated[Repeated, Argument(metavar="[CELL]...", help=f"{CELLS_HELP} Default: the matrix's default cell.")]
CellOrDefault = Annotated[
    str | None, Argument(metavar="[CELL]", help=f"{CELL_HELP} Default: the matrix's default cell.")
]
CellOrPicked = Annotated[
    str | None, Argument(metavar="[CELL]", help=f"{CELL_HELP} Default: the one that `torchkiln pick` chooses.")
]
AllCells = Annotated[bool, Option("--all", help="Use every cell of the matrix.")]
Flavor = Annotated[str, Option(metavar="NAME", help="Flavor of the image, such as runtime or dev.")]
Mirror = Annotated[
    Repeated,
    Option(
        envvar="TORCHKILN_MIRROR",
        metavar="NAME",
        help="Mirror profile to download from, such as aliyun or tsinghua. Repeat it to try several in order.",
    ),
]
RequirementsOption = Annotated[
    Path | None,
    Option("--requirements", "-r", metavar="FILE", help=f"{REQUIREMENTS_FORMATS} Extras may follow: FILE[NAME]."),
]
Locked = Annotated[
    bool,
    Option("--locked", help="Fail if a lock is missing or stale, or a locked system package is no longer available."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON on standard output.")]


class PassthroughCommand(Command):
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
        Option(
            envvar="TORCHKILN_MATRIX",
            metavar="PATH",
            help="Matrix file, or the folder that holds images/matrix.toml. "
            "Default: images/matrix.toml in or above the current folder, or else the built-in matrix.",
        ),
    ] = None,
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    context.obj = matrix


def load_project(context: typer.Context) -> Project:
    return Project.load(context.obj) if context.obj else Project.find()


def make_builder(context: typer.Context, mirrors: Repeated, *, locked: bool = False, no_cache: bool = False) -> Builder:
    project = load_project(context)
    return Builder(project, project.mirrors(mirrors or ()), Store(), locked=locked, no_cache=no_cache)


def chosen_cells(project: Project, names: Repeated, everything: bool = False) -> list[Cell]:
    if everything and names:
        raise InputError("--all was given together with cells.", "give one or the other.")
    if everything:
        return list(project.matrix.cells)
    return [project.matrix.cell(name) for name in dict.fromkeys(names or ())] or [project.matrix.cell()]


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


def print_rows(rows: Sequence[Mapping[str, object]], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        print_json(rows)
    else:
        print_table(columns, [["-" if row[key] is None else str(row[key]) for key in columns] for row in rows])
