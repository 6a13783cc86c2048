"""`torchkiln push`."""

from dataclasses import asdict
from typing import Annotated

import typer

from torchkiln.cli.options import AllCells, Cells, Flavor, Json, Mirror, builder_of, chosen_cells, print_json
from torchkiln.errors import InputError
from torchkiln.image import push as pushing
from torchkiln.matrix.model import BASE_FLAVOR


def push(
    context: typer.Context,
    registry: Annotated[str, typer.Option(envvar="TORCHKILN_REGISTRY", metavar="HOST/NAMESPACE", help="Where to.")],
    cells: Cells = None,
    everything: AllCells = False,
    flavor: Flavor = BASE_FLAVOR,
    allow_off_lock: Annotated[
        bool, typer.Option("--allow-off-lock", help="Push an image whose system packages are not the locked ones.")
    ] = False,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Push images, building them first if needed."""
    destination = pushing.Registry.parse(registry)
    builder = builder_of(context, mirror)
    recipes = [builder.recipe(cell, flavor) for cell in chosen_cells(builder.project, cells, everything)]
    report = []
    for recipe in recipes:
        built = builder.ensure(recipe)
        if built.off_lock and not allow_off_lock:
            raise InputError(
                f"{built.tag} is off its lock, so nobody could build it again.",
                "lock the current system packages with `torchkiln lock --upgrade-package tini`, "
                "or push it as it is with --allow-off-lock.",
            )
        pushed = pushing.push(built, destination)
        report.append(asdict(pushed))
        if not as_json:
            print(f"{pushed.reference}@{pushed.digest}", flush=True)
    if as_json:
        print_json(report)
