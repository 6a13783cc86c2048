"""`torchkiln build`."""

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
from torchkiln.errors import InputError
from torchkiln.image import expected, sbom
from torchkiln.matrix.model import BASE_FLAVOR


def build(
    context: typer.Context,
    cells: Cells = None,
    everything: AllCells = False,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Rebuild every layer, ignoring cached ones.")] = False,
    record: Annotated[
        bool,
        typer.Option("--record", help="Record each digest in images/expected.json for `verify`. Implies --locked."),
    ] = False,
    record_layers: Annotated[
        bool,
        typer.Option(
            "--record-layers",
            help="Like --record, but only the cell's layers, which a change to code or to the runtime leaves alone.",
        ),
    ] = False,
    locked: Locked = False,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Build images from their lock files.

    Missing files are downloaded first. The build itself runs with no network.

    \b
    Examples:
      torchkiln build
      torchkiln build 2.10.0-cuda12.8 --flavor dev
      torchkiln build -r requirements.txt --mirror aliyun
    """
    if record and record_layers:
        raise InputError("--record includes the layers.", "remove --record-layers.")
    builder = builder_of(context, mirror, locked=locked or record or record_layers, no_cache=no_cache)
    recipes = [builder.recipe(cell, flavor, requirements) for cell in chosen_cells(builder.project, cells, everything)]
    report = []
    for recipe in recipes:
        built = builder.build(recipe)
        sbom.export(builder.project, built.tag)
        report.append({"cell": built.cell, "tag": built.tag, "image_id": built.image_id})
        if record:
            expected.record(builder.project, described := builder.describe(recipe))
            report[-1]["digest"] = described.digest
            progress.note(f"recorded {described.digest} in {expected.path(builder.project)}")
        elif record_layers:
            expected.record(builder.project, layers := builder.describe(recipe).of_the_cell(recipe))
            progress.note(f"recorded {len(layers.layers)} layers in {expected.path(builder.project)}")
        if not as_json:
            print(built.tag, built.image_id, flush=True)
    if as_json:
        print_json(report)
