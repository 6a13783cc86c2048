"""`torchkiln fetch`."""

from pathlib import Path
from typing import Annotated

import typer

from torchkiln import progress
from torchkiln.cli.options import (
    AllCells,
    Cells,
    Flavor,
    Json,
    Locked,
    Mirror,
    RequirementsOption,
    builder_of,
    chosen_cells,
    print_json,
)
from torchkiln.errors import BuilderError
from torchkiln.fetch import tools
from torchkiln.image.context import lay_out
from torchkiln.matrix.model import BASE_FLAVOR


def fetch(
    context: typer.Context,
    cells: Cells = None,
    everything: AllCells = False,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    contexts: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write build contexts and a script for plain `docker build` here."),
    ] = None,
    locked: Locked = False,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Download an image's packages, to build it offline later.

    \b
    Examples:
      torchkiln fetch --mirror tsinghua
      torchkiln fetch 2.10.0-cuda12.8 --contexts contexts
    """
    builder = builder_of(context, mirror, locked=locked)
    report = []
    for cell in chosen_cells(builder.project, cells, everything):
        recipe = builder.fetch(builder.recipe(cell, flavor, requirements))
        script = contexts and lay_out(recipe.last, recipe.tag, builder.store, contexts / f"{cell.name}-{flavor}")
        report.append({"cell": cell.name, "store": str(builder.store.root), "script": script and str(script)})
        if not as_json:
            print(f"{recipe.tag}: all files are in {builder.store.root}" + (f"; to build: {script}" if script else ""))
    try:
        tools.package("crane", builder.project, builder.mirrors, builder.store)
    except BuilderError as error:
        progress.warn(f"`push` will have to download its registry client: {error.cause}")
    if as_json:
        print_json(report)
