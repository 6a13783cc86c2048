"""`torchkiln push`."""

from typing import Annotated

import typer

from torchkiln.cli.options import (
    AllCells,
    Cells,
    Flavor,
    Json,
    Mirror,
    RequirementsOption,
    builder_of,
    chosen_cells,
    print_json,
)
from torchkiln.errors import InputError
from torchkiln.image import push as pushing
from torchkiln.image import pushed as records
from torchkiln.matrix.model import BASE_FLAVOR


def push(
    context: typer.Context,
    registry: Annotated[str, typer.Option(envvar="TORCHKILN_REGISTRY", metavar="HOST/NAMESPACE", help="Where to.")],
    cells: Cells = None,
    everything: AllCells = False,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    allow_off_lock: Annotated[
        bool, typer.Option("--allow-off-lock", help="Push an image whose system packages are not the locked ones.")
    ] = False,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Push images, building them first if needed, and record their digests in images/digests.json."""
    destination = pushing.Registry.parse(registry)
    builder = builder_of(context, mirror)
    # Before the uploads, so that a damaged record does not come to light after them.
    records.read(builder.project)
    recipes = [builder.recipe(cell, flavor, requirements) for cell in chosen_cells(builder.project, cells, everything)]
    report = []
    for recipe in recipes:
        built = builder.ensure(recipe)
        if built.off_lock and not allow_off_lock:
            raise InputError(
                f"{built.tag} is off its lock, so nobody could build it again.",
                "lock the current system packages with `torchkiln lock --upgrade-package tini`, "
                "or push it as it is with --allow-off-lock.",
            )
        pushed = pushing.push(built, destination, builder.store)
        records.record(builder.project, pushed)
        report.append(pushed.model_dump())
        if not as_json:
            print(pushed.reference, pushed.pinned, pushed.by_digest, sep="\n", flush=True)
    if as_json:
        print_json(report)
