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
    builder = builder_of(context, mirror, locked=locked or record, no_cache=no_cache)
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
        if not as_json:
            print(built.tag, built.image_id, flush=True)
    if as_json:
        print_json(report)
