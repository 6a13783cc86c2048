"""`torchkiln lock`."""

import os
from typing import Annotated

import typer

from torchkiln import progress
from torchkiln.cli.options import (
    CELLS_HELP,
    Json,
    Mirror,
    RequirementsOption,
    chosen_cells,
    print_json,
    print_table,
    project_of,
)
from torchkiln.clients.store import Store
from torchkiln.customize.requirements import Requirements
from torchkiln.image.builder import Builder
from torchkiln.image.wheel_builder import WheelBuilder
from torchkiln.lock import requests
from torchkiln.lock.image_locks import collect
from torchkiln.lock.locker import Locker
from torchkiln.lock.wheels import Resolver
from torchkiln.matrix.model import Cell, Platform
from torchkiln.matrix.project import Project, host_platform


def lock(
    context: typer.Context,
    cells: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CELL]...", help=f"{CELLS_HELP} Default: all, or the default cell with -r."),
    ] = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Upgrade every package to its newest version.")] = False,
    upgrade_package: Annotated[
        list[str] | None,
        typer.Option("--upgrade-package", "-P", metavar="NAME", help="Upgrade this package. Repeatable."),
    ] = None,
    resolver: Annotated[
        Resolver, typer.Option(metavar="NAME", help="Resolver for Python packages: uv or pip-tools.")
    ] = Resolver.UV,
    requirements: RequirementsOption = None,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Update the lock files to match the matrix.

    Pinned versions are kept wherever they still satisfy the requirements.

    \b
    Examples:
      torchkiln lock
      torchkiln lock --upgrade-package transformers
    """
    project = project_of(context)
    locker = Locker(project.mirrors(mirror or ()), Store(), resolver, upgrade, upgrade_package or ())
    own, builder = Requirements.of(project, requirements), Builder(project, locker.mirrors, locker.store)
    # A requirements file seldom resolves in every cell, so by default it is locked for the default cell only.
    for cell in chosen_cells(project, cells, everything=not cells and not requirements):
        if not cells and cell.index == "pytorch" and not (project.lockfiles / cell.name).is_dir():
            progress.note(f"{cell.name} stays unlocked until it is named or built: it needs PyTorch's own index.")
            continue
        for platform in _platforms(project, cell):
            for flavor in project.matrix.flavors:
                locks = collect(project, cell, flavor, platform, locker.update)
                is_here = platform == host_platform()
                nvcc = requests.nvcc(project, cell, platform)
                if project.matrix.asks_for_nvcc(flavor) and cell.can_have_nvcc and (is_here or nvcc.path.exists()):
                    locker.update(nvcc)
                if own and (is_here or own.request(locks).path.exists()):
                    own.report_changed_pins(locks, own.update(locks, locker, WheelBuilder(builder).build))
    for request in (requests.tool(project, name, host_platform()) for name in ("crane", "cosign")):
        if request.path.exists():
            locker.update(request)
    locker.check_upgrades_were_found()
    rows = [(os.path.relpath(c.lock, project.root), c.package, c.old, c.new) for c in locker.changes]
    if as_json:
        print_json([dict(zip(("lock", "package", "old", "new"), row, strict=True)) for row in rows])
    elif rows:
        print_table(("lock", "package", "old", "new"), [[value or "-" for value in row] for row in rows])
    else:
        print("The lock files are up to date; no pinned version changed.")


def _platforms(project: Project, cell: Cell) -> list[Platform]:
    """With a custom base image, only this machine's platform can be locked: the image must be read."""
    return [name for name in cell.platforms if not project.matrix.image.base or name == host_platform()]
